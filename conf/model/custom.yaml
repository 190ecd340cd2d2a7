# Chosen for you by `model._target_=my.factory`. Add its settings with `+model.NAME=VALUE`.
_target_: ???
