padding: 1
_target_: my_recipe.noise
sigma: 0.05
