# torchvision's DeepLabV3 on ResNet-50.
defaults:
  - torchvision

arch: deeplabv3_resnet50
args:
  aux_loss: true
