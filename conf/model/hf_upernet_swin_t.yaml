# transformers' UperNet on Swin-T.
defaults:
  - hf

arch: upernet
repo: microsoft/swin-tiny-patch4-window7-224
args:
  backbone_config:
    model_type: swin # Its defaults are Swin-T's.
    drop_path_rate: 0.3
    out_features: [stage1, stage2, stage3, stage4]
