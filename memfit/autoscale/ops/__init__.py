"""What the compiler knows about each operator, with a file for each family.

For example, this says how a convolution runs on a micro-batch:

    define("convolution", splits=by_sample("input", 0))
    define("convolution_backward", splits=by_sample("grad_output input", 0, Sum, Sum))

The named arguments are cut along the batch axis, and the weight is passed whole. An output marked 0
comes out cut along axis 0, and the weight's and the bias's gradients are summed over the pieces.
`spec_of(node)` returns such facts as an `OpSpec`. An operator without any is not split.
"""

from memfit.autoscale.ops import allocation, attention, batch_norm, convolution, elementwise  # noqa: F401, I001
from memfit.autoscale.ops import group_norm, losses, matrices, norms, recurrent, resampling  # noqa: F401
from memfit.autoscale.ops import instance_norm, proposals, shapes, sums, tiles, transfers  # noqa: F401
