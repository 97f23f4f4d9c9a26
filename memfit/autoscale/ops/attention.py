"""Fused attention: the CPU's kernel, CUDA's three, Intel's and Apple's."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.allocation import keeping
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import Split, broadcast, tensor_arguments
from memfit.autoscale.ops.spec import Outputs, define, unchanged

MASK_ALIGNMENT = 8
"""The memory-efficient kernel needs its mask's rows aligned to so many elements."""


def _on_attention_layouts(op: Callable[..., Any], efficient: bool) -> Callable[..., Any]:
    """Restore the strides that CUDA's kernels assume, which joining or offloading loses."""

    def call(**args: Any) -> Any:
        if "logsumexp" in args:
            args["logsumexp"] = args["logsumexp"].contiguous()
        if efficient and "out" in args:
            args["out"] = args["out"].transpose(1, 2).contiguous().transpose(1, 2)
        if efficient and args["attn_bias"] is not None:
            args["attn_bias"] = _with_aligned_rows(args["attn_bias"])
        return op(**args)

    return call


def _with_aligned_rows(mask: Tensor) -> Tensor:
    *outer, inner = mask.stride()
    if inner == 1 and not any(n % MASK_ALIGNMENT for n in (*outer, mask.storage_offset())):
        return mask
    # What is only repeated, over heads for instance, is not copied.
    distinct = mask[tuple(slice(None if stride else 1) for stride in outer)]
    columns = mask.shape[-1]
    padded = mask.new_zeros(*distinct.shape[:-1], columns + -columns % MASK_ALIGNMENT)
    return padded[..., :columns].copy_(distinct).expand(mask.shape)


def _lower(graph: Graph, node: Node, efficient: bool = False) -> Outputs:
    """Drop the outputs that hold nothing, such as the seeds of a call without dropout."""
    node.op = _on_attention_layouts(node.op, efficient)
    if not node.args.get("grad_input_mask", [True])[-1]:  # No kernel makes the mask's gradient.
        return keeping(graph, node, 3)
    if node.random or "out" in node.args or node.args.get("return_debug_mask"):
        return unchanged(graph, node)
    return keeping(graph, node, 2 if node.args.get("compute_log_sumexp", True) else 1)


def _splits(node: Node) -> Iterator[Split]:
    """Cut the batch axis, unless there is dropout, whose mask would depend on the cut."""
    tensors, query = tensor_arguments(node), node.args["query"]
    masks = {key: value for key, value in tensors.items() if key.startswith("attn_")}
    samples = {k: v for k, v in tensors.items() if not k.startswith(("attn_", "philox_"))}
    batched = [*samples.values(), *node.results]
    if not node.args["dropout_p"] and all(v.shape[:1] == query.shape[:1] for v in batched):
        cut = dict.fromkeys(samples, 0) | broadcast(masks, query.shape, 0)
        yield Split(cut, (0,) * len(node.outputs))


def _tiles(node: Node, by_rows: bool = False) -> Iterator[Split]:
    """Cut the heads or the query's rows. All rows read the keys, and add to their gradient."""
    for split in _splits(node):
        query, is_backward = node.args["query"], "out" in node.args
        masks = {k: v for k, v in tensor_arguments(node).items() if k.startswith("attn_")}
        others = split.inputs.keys() - masks.keys()
        yield Split(
            dict.fromkeys(others, 1) | broadcast(masks, query.shape, 1), (1,) * len(node.outputs)
        )
        if by_rows and not node.args["is_causal"]:
            cut = dict.fromkeys(others - {"key", "value"}, 2) | broadcast(masks, query.shape, 2)
            yield Split(cut, (2, Sum, Sum) if is_backward else (2,) * len(node.outputs))


def _flops(node: Node) -> int:
    query, key, value = (node.args[name].shape for name in ("query", "key", "value"))
    # The backward pass computes the scores again, and then takes two products for each one.
    by_keys, by_values = (3, 2) if "out" in node.args else (1, 1)
    scores = math.prod(query[:-1]) * key[-2]
    return int(2 * scores * (by_keys * key[-1] + by_values * value[-1]))


def _on_gpu(node: Node) -> workspace.Bytes:
    """Count the aligned copy of the mask, and the backward pass's float32 sums and copies."""
    args, total = node.args, 0
    mask = args.get("attn_bias")
    while mask and mask.node and mask.node.view:
        mask = mask.node.args["self"]
    if mask and mask.node and mask.shape[:1] == args["query"].shape[:1]:
        total += mask.nbytes
    if "out" in args:
        total += 4 * sum(args[key].numel for key in ("query", "key", "value", "out"))
        total += 2 * args["out"].nbytes
    return total, 0


def _scores(node: Node) -> workspace.Bytes:
    """Count the scores and their softmax, which Apple's kernel may materialise."""
    query, key = node.args["query"], node.args["key"]
    return 2 * query.nbytes // query.shape[-1] * key.shape[-2], 0


for _kernel, _lowering in (
    ("flash_attention_for_cpu", unchanged),
    ("flash_attention", _lower),
    ("cudnn_attention", _lower),
    ("fused_attention_overrideable", _lower),
    ("efficient_attention", partial(_lower, efficient=True)),
):
    _name = f"_scaled_dot_product_{_kernel}"
    define(f"{_name}*", lower=_lowering, splits=_splits, flops=_flops, gpu_workspace=_on_gpu)
    define(f"{_name}*", tiles=_tiles)
    define(f"{_name}_backward", launches=3)
# CUDA's kernels pad their statistics along the rows, so there a head is the smallest tile.
define("_scaled_dot_product_flash_attention_for_cpu*", tiles=partial(_tiles, by_rows=True))
define(  # Apple's kernel has no backward pass, and torch reads only its first result.
    "_scaled_dot_product_attention_math_for_mps",
    lower=partial(keeping, count=1),
    splits=_splits,
    flops=_flops,
    tiles=partial(_tiles, by_rows=True),
    gpu_workspace=_scores,
)
