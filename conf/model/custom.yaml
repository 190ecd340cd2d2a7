# `model._target_=my.factory` selects this automatically. Add its settings with `+model.NAME=VALUE`.
_target_: ???
