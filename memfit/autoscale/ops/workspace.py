"""The memory that an operator takes inside a call, which no tensor of the graph shows.

Each function returns the bytes that scale with the batch, and the rest.
"""

import math
from collections.abc import Callable, Sequence

import torch

from memfit.autoscale.ir.graph import CHANNELS_LAST, Node, Value

Bytes = tuple[int, int]

_CONVOLUTIONS = "convolution", "convolution_backward"


def lstm_bytes_per_row(x: Sequence[int], states: Sequence[int], dtype: torch.dtype) -> int:
    """What an LSTM keeps for its backward pass, as measured on a CPU."""
    steps = x[0] * x[1] // states[1]
    return steps * states[0] * (7 * states[2] + 2 * x[2]) * dtype.itemsize


def _lstm(node: Node) -> Bytes:
    x, h = node.args["x"], node.args["h"]
    row = lstm_bytes_per_row(x.shape, h.shape, x.dtype)
    return 0, 5 * row * min(node.args["chunk"], h.shape[1]) // 2


def _target_weight(node: Node) -> Bytes:
    return node.args["target"].numel * (17 if node.args["weight"] else 9), 0


ANYWHERE: dict[str, Callable[[Node], Bytes]] = {
    "lstm_rows": _lstm,
    "lstm_rows_backward": _lstm,
    "gathered_loss": lambda node: (0, node.args["workspace"]),
    "target_weight": _target_weight,
}


def _with_gaps(node: Node) -> int:
    return sum(value.nbytes for value in node.inputs if not value.dense)


def _reordered(*values: Value) -> int:
    return sum(v.nbytes for v in values if not v.dense or v.order != tuple(range(v.ndim)))


def _maps(node: Node) -> tuple[Value, Value]:
    """A convolution's input and output, in either pass."""
    return node.args["input"], node.args.get("grad_output") or node.output


def on_cpu(node: Node) -> Bytes:
    """As measured."""
    if node.name in _CONVOLUTIONS:
        return _cpu_convolution(node)
    if node.name == "bn_moments":
        x = node.args["x"]
        if x.order == CHANNELS_LAST and x.dense and x.dtype.itemsize >= 4:
            return 0, 8 * x.nbytes // (x.shape[0] * x.shape[2])
        return x.numel * max(4, x.dtype.itemsize), 0
    if node.name in ("sort", "topk"):
        return 0, 16 * node.args["self"].shape[-1]
    if node.name in ("native_layer_norm", "native_layer_norm_backward", "native_group_norm"):
        return _reordered(node.args["input"]), 0
    if "softmax" in node.name:
        return _reordered(*node.inputs), 0
    if "upsample" in node.name or "pool" in node.name:
        return _with_gaps(node), 0
    return 0, 0


def _cpu_convolution(node: Node) -> Bytes:
    args, backward = node.args, node.name.endswith("backward")
    (x, y), weight = _maps(node), node.args["weight"]
    if x.dtype == torch.float64:  # Unfolds its input into columns.
        positions = x if args["transposed"] else y
        columns = math.prod(weight.shape[1:]) * (positions.numel // positions.shape[1])
        return columns * 8 + y.nbytes * backward, weight.nbytes
    if x.is_channels_last or weight.is_channels_last:
        copied = (value for value in (x, y) if not (value.is_channels_last and value.dense))
        weights = 1 + 2 * backward + (not weight.is_channels_last)
        return sum(value.nbytes for value in copied), weights * weight.nbytes
    # Otherwise oneDNN works on copies in a layout of its own.
    copies = [_blocked(x), _blocked(y)]
    if backward and max(args["stride"]) > 1 and args["output_mask"][0]:
        return copies[0] + max(copies), 3 * weight.nbytes
    if backward:
        return sum(copies), 3 * weight.nbytes
    return max(copies[0] + copies[1] - y.nbytes, copies[1]), weight.nbytes


def _blocked(value: Value) -> int:
    """Its size with the channels padded to whole vector registers."""
    channels = value.shape[1]
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return (
        value.nbytes if channels < 4 else value.nbytes // channels * -(-channels // block) * block
    )


def on_cuda(node: Node, convolution_factor: float) -> Bytes:
    """From torch's kernels. An operator that is not known is allowed a copy of every operand."""
    if node.name in _CONVOLUTIONS:  # cuDNN works on copies in a layout of its own.
        copies = convolution_factor * sum(value.nbytes for value in _maps(node))
        return round(copies) + _with_gaps(node), 3 * node.args["weight"].nbytes
    if is_known_on_cuda(node) or node.name.endswith("_"):  # In place, as a meter sees some.
        return _ON_CUDA.get(node.name, _nothing)(node), 0
    return sum(value.nbytes for value in (*node.inputs, *node.results)), 0


def is_known_on_cuda(node: Node) -> bool:
    listed = node.name in _ON_CUDA or node.name in ANYWHERE or node.name in _CONVOLUTIONS
    return listed or node.view or node.pointwise


def _nothing(node: Node) -> int:
    return 0


def _contiguous_copies(node: Node) -> int:
    return _reordered(*node.inputs)


def _first_input(node: Node) -> int:
    return node.inputs[0].nbytes


def _cast_before_reducing(node: Node) -> int:
    """A sum of flags first makes them 8-byte integers. Only 16-bit floats widen on the way."""
    x, y = node.inputs[0], node.output
    widens = x.dtype.is_floating_point and y.dtype == torch.float32
    return 0 if x.dtype == y.dtype or widens else x.numel * y.dtype.itemsize


def _sort(node: Node) -> int:
    """A second buffer of keys, and two of indices."""
    x = node.inputs[0]
    return 2 * x.nbytes + 16 * x.numel


def _attention(node: Node) -> int:
    """A mask with its rows aligned again, and in the backward pass float32 sums and copies."""
    args, total = node.args, 0
    mask = args.get("attn_bias")
    while mask and mask.node and mask.node.view:
        mask = mask.node.args["self"]
    if mask and mask.node and mask.shape[:1] == args["query"].shape[:1]:
        total += mask.nbytes
    if "out" in args:
        total += 4 * sum(args[key].numel for key in ("query", "key", "value", "out"))
        total += 2 * args["out"].nbytes
    return total


def _for(names: str, workspace: Callable[[Node], int]) -> dict[str, Callable[[Node], int]]:
    """A star stands for an operator and its backward."""
    spelt = [name.replace("*", end) for name in names.split() for end in ("", "_backward")]
    return dict.fromkeys(spelt, workspace)


_ON_CUDA = {
    **_for(
        """blank filled overwritten gather cat stack flip constant_pad_nd repeat copy fill zero
        empty empty_like empty_permuted empty_strided new_empty new_empty_strided zeros zeros_like
        new_zeros ones ones_like new_ones full full_like new_full scalar_tensor arange linspace
        _unsafe_view slice_backward select_backward slice_scatter select_scatter scatter
        scatter_add index index_select index_add floor_divide where masked_fill clone
        native_dropout* bernoulli rand rand_like randn randn_like uniform normal
        _prelu_kernel* elu* gelu* glu* hardsigmoid* hardswish* hardtanh* leaky_relu* mish* silu*
        softplus* threshold* log_sigmoid_forward log_sigmoid_backward
        amax amin max min any all argmax argmin var std var_mean std_mean linalg_vector_norm
        native_batch_norm bn_moments bn_normalise bn_running bn_invstd bn_gain bn_corrections
        bn_input_gradient grid_sampler_2d* grid_sampler_3d* mse_loss_backward huber_loss_backward
        smooth_l1_loss_backward binary_cross_entropy_backward""",
        _nothing,
    ),
    **_for(
        """_to_copy mm addmm bmm baddbmm mv dot vdot bn_gradient_sums native_batch_norm_backward
        cudnn_batch_norm* avg_pool2d* _adaptive_avg_pool2d* max_pool2d_with_indices*
        max_pool3d_with_indices* upsample_nearest2d* upsample_bilinear2d*
        _upsample_nearest_exact2d*""",
        _with_gaps,
    ),
    **_for(
        """_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum
        native_layer_norm* native_group_norm* _weight_norm_interface* nll_loss_forward
        nll_loss_backward nll_loss2d_forward nll_loss2d_backward avg_pool3d* _adaptive_avg_pool3d*
        adaptive_max_pool2d* adaptive_max_pool3d* max_unpool2d max_unpool3d im2col col2im
        reflection_pad1d* reflection_pad2d* reflection_pad3d* replication_pad1d*
        replication_pad2d* replication_pad3d* upsample_nearest1d* upsample_nearest3d*
        upsample_linear1d* upsample_bicubic2d* upsample_trilinear3d* _upsample_bilinear2d_aa*
        _upsample_nearest_exact1d* _upsample_nearest_exact3d*""",
        _contiguous_copies,
    ),
    **_for(
        """logsumexp roll pixel_shuffle pixel_unshuffle _safe_softmax topk mse_loss huber_loss
        smooth_l1_loss binary_cross_entropy""",
        _first_input,
    ),
    **_for("sum mean prod", _cast_before_reducing),
    **_for(
        """_scaled_dot_product_flash_attention* _scaled_dot_product_efficient_attention*
        _scaled_dot_product_cudnn_attention*""",
        _attention,
    ),
    "binary_cross_entropy_with_logits": lambda node: 3 * _first_input(node),
    "bn_frozen_input_gradient": lambda node: 4 * node.output.numel,
    "count_nonzero": lambda node: 9 * node.inputs[0].numel,
    "sort": _sort,
}
