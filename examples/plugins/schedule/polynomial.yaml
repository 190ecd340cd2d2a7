_target_: my_recipe.polynomial
power: 2
