# The errors and the gap alone. They are taken with every other choice too.
errors:
  _target_: robustgap.measures.errors
