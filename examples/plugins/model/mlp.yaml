_target_: my_parts.mlp
hidden: 64
