defaults:
  - smp

arch: segformer
encoder: mit_b0
