# A file with the keys `image` and `label`. Give extra_data.path.
name: npz
