"""`robustgap calibrate`: trials on made-up images that check a device and time a study on it."""
