"""Page segmentation finds the baselines and regions of manuscripts and prints."""

from memfit.tasks.pages.settings import Config as Config
