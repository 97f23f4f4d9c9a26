"""Page segmentation: the baselines and regions of manuscripts and prints."""
