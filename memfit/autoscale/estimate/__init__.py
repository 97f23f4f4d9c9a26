"""Plans for a CUDA GPU, made without one. Nothing that trains imports this."""

from memfit.autoscale.estimate.estimator import CudaEstimator, estimate

__all__ = ["CudaEstimator", "estimate"]
