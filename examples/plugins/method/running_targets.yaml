_target_: my_recipe.running_targets
start: 2
