# Eight cheap measures. Their settings match kim2023.yaml, so that both share stored results.
average_ce:
  _target_: robustgap.measures.average_ce
average_ce_pgd:
  _target_: robustgap.measures.average_ce
  pgd: true
inverse_margin:
  _target_: robustgap.measures.inverse_margin
  percentile: 10
  squash: softmax  # the paper writes sigmoid
inverse_margin_pgd:
  _target_: robustgap.measures.inverse_margin
  pgd: true
  percentile: 10
  squash: softmax
prob_margin:
  _target_: robustgap.measures.prob_margin
  squash: softmax
prob_margin_pgd:
  _target_: robustgap.measures.prob_margin
  pgd: true
  squash: softmax
x_grad_norm:
  _target_: robustgap.measures.x_grad_norm
x_grad_norm_pgd:
  _target_: robustgap.measures.x_grad_norm
  pgd: true
