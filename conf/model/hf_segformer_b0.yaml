# transformers' SegFormer-B0.
defaults:
  - hf

arch: segformer # Its defaults are B0's.
repo: nvidia/mit-b0
