_target_: my_parts.logit_pairing
weight: 0.5
