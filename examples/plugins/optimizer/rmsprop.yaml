_target_: my_recipe.rmsprop
alpha: 0.99
