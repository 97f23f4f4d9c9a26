"""`nnUNet_extTrainer` must name this folder, which `python -m memfit.nnunet` prints."""
