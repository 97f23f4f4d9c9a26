# The SegFormer of segmentation_models.pytorch.
defaults:
  - smp

arch: segformer
encoder: mit_b0
