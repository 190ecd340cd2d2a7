_target_: my_recipe.logit_squeezing
weight: 0.05
