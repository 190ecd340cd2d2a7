# @package _global_
# Figure 4 of Tian and Mao. The paper does not give its three values of weight decay.
defaults:
  - tian_cifar10
  - _self_

grid:
  optimizer.weight_decay: [1e-4, 5e-4, 1e-3]
