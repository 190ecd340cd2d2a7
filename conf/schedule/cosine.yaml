# Half a cosine wave, from lr down to 0.
_target_: robustgap.training.cosine
warmup: 0 # the fraction of all steps over which the learning rate first rises from 0
