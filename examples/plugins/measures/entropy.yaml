entropy:
  _target_: my_parts.entropy
entropy_pgd:
  _target_: my_parts.entropy
  pgd: true
