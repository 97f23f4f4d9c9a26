defaults:
  - torchvision

arch: deeplabv3_resnet50
args:
  aux_loss: true
