"""The numbers that the GPUs' own operators give when split, from stand-ins on the CPU.

The stand-ins refuse what the real kernels refuse, and read what they read.
"""

import math

import pytest
import torch
from torch.nn import functional as F

from memfit import Autoscaler
from memfit.autoscale.device import torch_private as private
from tests.autoscale.small import Apply, batch, net
from tests.parity import assert_fully_split, assert_parity, cross_entropy

aten = torch.ops.aten
SIDE, TOKENS = 7, 70
OTHERS = {"intel": "fused_attention_overrideable", "apple": "attention_math_for_mps"}


def scores(query, key, mask):
    return query @ key.transpose(2, 3) / math.sqrt(query.shape[3]) + (0 if mask is None else mask)


def forward(query, key, value, mask):
    logits = scores(query, key, mask)
    out = (logits.softmax(3) @ value).transpose(1, 2).contiguous().transpose(1, 2)
    return out, logits.logsumexp(3)


def backward(grad, query, key, value, mask, out, logsumexp):
    assert logsumexp.is_contiguous()
    weights = (scores(query, key, mask) - logsumexp[:, :, :TOKENS, None]).exp()
    by_score = weights * (grad @ value.transpose(2, 3) - (grad * out).sum(3, keepdim=True))
    scaled = by_score / math.sqrt(query.shape[3])
    return scaled @ key, scaled.transpose(2, 3) @ query, weights.transpose(2, 3) @ grad, by_score


def require_aligned(mask):
    if mask is not None and any(stride % 8 for stride in mask.stride()[:3]):
        raise RuntimeError("attn_bias is not correctly aligned")


def seeds():
    return torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)


def efficient(query, key, value, mask, *options, **scale):
    require_aligned(mask)
    out, logsumexp = forward(query, key, value, mask)
    return out, F.pad(logsumexp, (0, -TOKENS % 32)), *seeds()


def efficient_backward(grad, query, key, value, mask, out, logsumexp, *rest, **scale):
    require_aligned(mask)
    assert out.transpose(1, 2).is_contiguous()
    *gradients, of_mask = backward(grad, query, key, value, mask, out, logsumexp)
    return *gradients, of_mask if rest[3][3] else None


def cudnn(query, key, value, mask=None, *options, **scale):
    out, logsumexp = forward(query, key, value, mask)
    return out, logsumexp, None, None, TOKENS, TOKENS, *seeds(), None


def cudnn_backward(grad, query, key, value, out, logsumexp, seed, offset, mask, *rest, **scale):
    return backward(grad, query, key, value, mask, out, logsumexp)[:3]


def flash_backward(grad, query, key, value, out, logsumexp, *rest, **scale):
    return backward(grad, query, key, value, None, out, logsumexp)[:3]


def intel_backward(grad, query, key, value, mask, wanted, out, logsumexp, *rest, **scale):
    *gradients, of_mask = backward(grad, query, key, value, mask, out, logsumexp)
    return *gradients, of_mask if wanted[3] else None


def apple(query, key, value, mask=None, *options, **scale):
    weights = scores(query, key, mask).softmax(3)
    return weights @ value, weights


def batch_norm(x, weight, bias, mean, var, training, momentum, eps):
    results = torch.native_batch_norm(x, weight, bias, mean, var, training, momentum, eps)
    return *results, torch.empty(0, dtype=torch.uint8)


def batch_norm_backward(x, grad, weight, mean, var, saved_mean, invstd, eps, reserve):
    statistics = mean, var, saved_mean, invstd
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


@pytest.fixture(autouse=True)
def _stand_ins():
    with private.kernels_overridden(
        "CPU",
        _scaled_dot_product_efficient_attention=efficient,
        _scaled_dot_product_efficient_attention_backward=efficient_backward,
        _scaled_dot_product_cudnn_attention=cudnn,
        _scaled_dot_product_cudnn_attention_backward=cudnn_backward,
        _scaled_dot_product_flash_attention=lambda q, k, v, *rest, **scale: cudnn(q, k, v, None),
        _scaled_dot_product_flash_attention_backward=flash_backward,
        _scaled_dot_product_fused_attention_overrideable=cudnn,
        _scaled_dot_product_fused_attention_overrideable_backward=intel_backward,
        _scaled_dot_product_attention_math_for_mps=apple,
        cudnn_batch_norm=batch_norm,
        cudnn_batch_norm_backward=batch_norm_backward,
    ):
        yield


def padded(mask):
    return F.pad(mask, (0, -TOKENS % 8))[..., :TOKENS]


MASKS = {
    "none": lambda x: None,
    "shared": lambda x: torch.linspace(0, 3, TOKENS**2).to(x).view(1, 1, TOKENS, TOKENS).sin(),
    "per sample": lambda x: (x[:, :1, :, :1] * x[:, :1, None, :, 1]).tanh(),
}


def skip_if_it_has_no_shapes(plan):
    notes = "".join(plan.notes)
    is_new = any(name in notes for name in OTHERS.values()) and torch.__version__ < "2.11"
    if is_new and "needs real values" in notes:
        pytest.skip(f"it is exact, but torch {torch.__version__} cannot trace it")


def attention(kernel, masked, dropout=0.0):
    def layer(x, m):
        tokens = x.flatten(2).transpose(1, 2).unflatten(2, (2, 3)).transpose(1, 2)
        mask = MASKS[masked](tokens if kernel == "efficient" else tokens.detach())
        if kernel == "efficient" and mask is not None:
            mask = padded(mask).expand(len(x), 2, -1, -1)
        op = getattr(aten, f"_scaled_dot_product_{OTHERS.get(kernel, f'{kernel}_attention')}")
        options = (mask, dropout) if kernel in OTHERS else (mask, True, dropout)
        options = (dropout,) if kernel == "flash" else options
        out = op(tokens, tokens.sin(), tokens + 1, *options)[0]
        return out.transpose(2, 3).reshape(x.shape)

    return net(Apply(layer))


@pytest.mark.parametrize(
    "options",
    [{"micro_batch": 2}, {"budget": "min"}, {"budget": "min", "checkpointing": False}],
    ids=["kept", "recomputed", "offloaded"],
)
@pytest.mark.parametrize(
    ("kernel", "masked"),
    [("flash", "none"), *((k, m) for k in ("efficient", "cudnn", "intel") for m in MASKS)],
)
def test_attention_is_split_and_exact(kernel, masked, options):
    auto = assert_parity(attention(kernel, masked), cross_entropy, *batch(side=SIDE), **options)
    skip_if_it_has_no_shapes(auto.plan)
    assert (auto.plan.micro_batch < 5, auto.plan.notes) == (True, ())


@pytest.mark.parametrize("masked", MASKS)
def test_apples_attention_is_split_in_a_prediction(masked):
    model, inputs = attention("apple", masked), batch(side=SIDE)[0]
    auto = Autoscaler(model, budget="min", bands=1)
    with torch.no_grad():
        torch.testing.assert_close(auto.predict(inputs), model.eval()(inputs))
    skip_if_it_has_no_shapes(auto.predict_plan)
    assert_fully_split(auto.predict_plan, 1)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention_with_dropout_stays_whole_in_both_passes(kernel):
    model = attention(kernel, "per sample", dropout=0.1)
    (note,) = assert_parity(model, cross_entropy, *batch(side=SIDE), micro_batch=2).plan.notes
    assert f"{kernel}_attention (" in note
    assert f"{kernel}_attention_backward" in note


@pytest.mark.parametrize("training", [True, False])
def test_cudnns_batch_norm_is_pooled_over_the_batch(training):
    def layer(x, m):
        affine, running = (m.norm.weight, m.norm.bias), (m.norm.running_mean, m.norm.running_var)
        return aten.cudnn_batch_norm(x.tanh(), *affine, *running, training, 0.3, 1e-3)[0]

    model = net(Apply(layer, norm=torch.nn.BatchNorm2d(6)))
    auto = assert_parity(model, cross_entropy, *batch(), steps=3, micro_batch=2)
    assert_fully_split(auto.plan, 2)
