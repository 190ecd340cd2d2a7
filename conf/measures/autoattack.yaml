# The gap under AutoAttack, with its two errors. Needs the autoattack extra.
gap_autoattack:
  _target_: robustgap.measures.gap_autoattack
  examples: null  # from each split; null: as many as the costly measures take
