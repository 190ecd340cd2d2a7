# Only the errors and the gap. Every other choice of measures computes them too.
errors:
  _target_: robustgap.measures.errors
