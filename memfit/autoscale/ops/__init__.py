"""All that is known of each operator, with a file for each family."""

from memfit.autoscale.ops import allocation, attention, batch_norm, convolution, elementwise  # noqa: F401, I001
from memfit.autoscale.ops import group_norm, losses, matrices, norms, recurrent, resampling  # noqa: F401
from memfit.autoscale.ops import shapes, sums, transfers  # noqa: F401
