# @package _global_
# The 11-class, 480 x 360 CamVid, in the folders train, trainannot, val and valannot.
defaults:
  - override /model: hardnet

data:
  num_classes: 11
  class_names:
    [Sky, Building, Pole, Road, Pavement, Tree, SignSymbol, Fence, Car, Pedestrian, Bicyclist]
  ignore_index: 11
  crop: 320
optim:
  name: sgd
  lr: 0.02
  momentum: 0.9
  weight_decay: 5e-4
  schedule: polynomial
  power: 0.9
train:
  batch_size: 16
  steps: 10000
  val_every: 500
