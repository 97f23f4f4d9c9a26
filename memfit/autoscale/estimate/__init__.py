"""Plans for a CUDA card, made without one. Nothing that trains imports this."""

from memfit.autoscale.estimate.estimator import CudaEstimator

__all__ = ["CudaEstimator"]
