"""Every operator's rules, against the samples with which torch tests its own operators and layers.

Importing those samples freezes torch's flags and changes hypothesis's profile, so each test reads
them in a process of its own.
"""

import copy
import os
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, product
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.measure import in_fresh_process
from memfit.autoscale.ir.graph import aten, name_of
from memfit.autoscale.ops import spec
from tests.autoscale.splitting import Splitting
from tests.parity import assert_parity

pytestmark = pytest.mark.slow

ELSEWHERE = {
    # Only GPUs have these kernels. test_cuda_kernels.py and test_portable.py split them.
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
    "_scaled_dot_product_attention_math_for_mps",
    "_fused_rms_norm",
    # These are memfit's own, and the recorder puts them in. test_gpu.py splits the copy to a GPU,
    # test_operators.py LSTMs, and test_instances.py the pooling.
    "fetched",
    "lstm_rows",
    "pooled_proposals",
    # test_gpu_layout.py splits InstanceNorm, for which a CPU takes GroupNorm's kernel.
    "memfit.instance_norm",
    "in_normalise",
    "in_input_gradient",
}
"""No sample reaches these operators, or their backward ones, on a CPU."""

_WITHOUT_RULES = "fft.", "jiterator", "linalg.", "signal.", "sparse", "to_sparse", "svd_", "pca_"
"""These families run whole, and their samples take long."""
_REPEATING = "nn.Lazy", "nn.TransformerDecoder"
"""These layers call nothing that others do not."""
_REFUSALS = RuntimeError, ValueError, IndexError, AssertionError
_MORE = int(os.environ.get("MEMFIT_SAMPLES_FACTOR", 1))
"""Set it to 10 after changing a rule or upgrading torch, to try ten times as many samples."""


class Sample(NamedTuple):
    name: str
    function: Callable
    x: Any
    args: tuple
    kwargs: dict


def some_of(samples, most):
    samples = list(samples)
    return random.Random(0).sample(samples, min(len(samples), most * _MORE))


def operator_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        has_rules = "norm" in info.name or not info.name.startswith(_WITHOUT_RULES)
        if has_rules and torch.float64 in info.supported_dtypes("cpu"):
            samples = info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd)
            is_named = info.name.startswith("nn.") or spec.is_defined(
                getattr(aten, info.name, None)
            )
            for sample in some_of(samples, 10 if is_named else 3):
                yield Sample(info.name, info.op, sample.input, sample.args, sample.kwargs)


def rank_of(sample):
    x = sample.forward_input.args[0]
    return x.ndim if isinstance(x, Tensor) and x.numel() else 0


def layer_samples():
    """Yield each layer in training mode and, where that differs, in eval mode."""
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            options = dict(device="cpu", dtype=torch.float64, requires_grad=True, training=training)
            samples = [s for s in info.module_inputs_func(info, **options) if s.forward_input.args]
            batched = [s for s in samples if rank_of(s) == max(map(rank_of, samples))]
            for sample in some_of(batched, 0 if info.name.startswith(_REPEATING) else 1):
                built, given = sample.constructor_input, sample.forward_input
                layer = info.module_cls(*built.args, **built.kwargs).double().train(training)
                yield Sample(info.name, layer, given.args[0], given.args[1:], given.kwargs)


def enlarged(sample):
    """Return a larger input in both layouts, which the sample's other arguments may suit.

    Many samples are a single image of a few rows, which could hardly be cut.
    """
    x, others = sample.x, tree_leaves((sample.args, sample.kwargs))
    if not (sample.name.startswith("nn.") and floats_in(x) and 3 <= x.ndim <= 5):
        return []
    # Some kernels trust indices, or attention's keys, to fit the input, and crash if they do not.
    has_indices = any(isinstance(t, Tensor) and not t.is_floating_point() for t in others)
    if has_indices or "attention" in sample.name or not 0 < x.numel() < 2000:
        return []
    sizes = max(3, len(x)), x.shape[1], 2 * x.shape[2] + 7, *x.shape[3:]
    larger = x.detach().flatten()[torch.randint(x.numel(), sizes)]
    larger *= 1 - torch.rand_like(larger) / 100
    channels_last = larger.movedim(1, -1).contiguous().movedim(-1, 1)
    return [larger.requires_grad_(), channels_last.detach().requires_grad_()]


def floats_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]


def split_every_call():
    """Return the faults, and the rules by which nothing was split."""
    warnings.simplefilter("ignore")
    splitting = Splitting()
    for sample in chain(operator_samples(), layer_samples()):
        for x in (sample.x, *enlarged(sample)):
            with suppress(*() if x is sample.x else _REFUSALS), splitting:
                if outputs := floats_in(sample.function(x, *sample.args, **sample.kwargs)):
                    torch.autograd.backward(outputs, list(map(torch.randn_like, outputs)))
    defined = {
        (target, rule)
        for (target, facts), rule in product(spec._SPECS.items(), ("splits", "bands"))
        if rule in facts
    }
    return splitting.faults, {(name_of(op), rule) for op, rule in defined - splitting.exercised}


def test_every_rule_gives_torchs_result_along_every_axis():
    faults, never_split = in_fresh_process({}, split_every_call)
    assert not faults, "\n".join(faults[:20])
    assert not [each for each in never_split if each[0].removesuffix("_backward") not in ELSEWHERE]


class Sampled(nn.Module):
    """A sample as a model, with a gain through which the input's gradient shows."""

    def __init__(self, sample):
        super().__init__()
        self.layer, x = sample.function, sample.x
        self.gain = nn.Parameter(x.new_ones(x.shape[1], *[1] * (x.ndim - 2)))
        self.others = tree_map_only(Tensor, Tensor.detach, (sample.args, sample.kwargs))

    def forward(self, x):
        return floats_in(self.layer(x * self.gain, *self.others[0], **self.others[1]))


def projected(outputs, directions):
    return sum((y * direction).sum() for y, direction in zip(outputs, directions, strict=True))


def finite_step(sample):
    """Return a model and a batch, with the larger input if the layer takes that."""
    for x in (*enlarged(sample)[:1], sample.x):
        model = Sampled(sample)
        with suppress(*_REFUSALS):
            outputs = copy.deepcopy(model)(x)
            directions = list(map(torch.randn_like, outputs))
            if torch.autograd.grad(projected(outputs, directions), x)[0].isfinite().all():
                return model, x.detach(), directions
    return None


def step_through_every_layer():
    """Return the faults, and for each option the layers that left nothing unsplit under it."""
    warnings.simplefilter("ignore")
    faults, split = [], {"micro_batch": set(), "bands": set()}
    for sample in layer_samples():
        is_batch = isinstance(sample.x, Tensor) and sample.x.requires_grad and sample.x.ndim > 1
        if not (step := is_batch and finite_step(sample)):
            continue
        model, x, directions = step
        for option, size in [("micro_batch", 1 + (len(x) > 2)), ("bands", 2)][: 1 + (x.ndim > 2)]:
            options = {option: size}
            try:
                auto = assert_parity(copy.deepcopy(model), projected, x, directions, **options)
            except Exception as error:
                faults.append(f"{sample.name} of {x.shape} with {option}: {error!r}")
                continue
            is_cut = getattr(auto.plan, option) == size and (option == "bands" or len(x) > 1)
            if is_cut and not auto.plan.notes:
                split[option].add(sample.name.removeprefix("nn."))
    return faults, split


def test_a_step_through_each_layer_is_the_plain_one():
    faults, split = in_fresh_process({}, step_through_every_layer)
    assert not faults, "\n".join(faults[:20])
    kinds = "Conv ConvTranspose BatchNorm MaxPool AvgPool ReflectionPad ZeroPad"
    spatial = {f"{kind}{rank}d" for kind in kinds.split() for rank in (2, 3)}
    assert spatial - split["bands"] == set()
    assert (spatial | {"GroupNorm", "Linear", "MSELoss"}) - split["micro_batch"] == set()
