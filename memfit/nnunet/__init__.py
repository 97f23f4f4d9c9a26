"""The folder that `nnUNet_extTrainer` is to name. `python -m memfit.nnunet` prints it."""
