name: stripes
_target_: my_recipe.stripes
images: 600
val_size: 80
