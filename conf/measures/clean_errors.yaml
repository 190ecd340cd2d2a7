# The errors with no attack, and their difference `clean_gap`.
clean_errors:
  _target_: robustgap.measures.clean_errors
