"""The user's code runs once a step, and all that it does happens as in the plain loop."""

import copy
import functools
import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from memfit import Autoscaler, wrap
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.worlds import ROUTES, World, assert_same_world
from tests.parity import (
    assert_fully_split,
    assert_parity,
    assert_same,
    cross_entropy,
    plain_step,
    state_of,
)


def counting(x, m):
    m.calls += 1
    return x + m.calls * x.tanh()


def rebinding(x, m):
    m.state = m.state * 0.9 + x.detach().mean()
    return x * m.state


def reseeding(x, m):
    with torch.random.fork_rng():
        return F.dropout(x)


def hooking(x, m):
    x.register_hook(lambda gradient: gradient * 2)
    return x


def recurrent(x, m):
    rows = x.permute(0, 2, 3, 1).reshape(-1, 3, 6)
    return m.gru(rows)[0].reshape(len(x), *x.shape[2:], 6).permute(0, 3, 1, 2)


def hooked():
    layer = nn.Conv2d(6, 6, 1)
    layer.register_forward_hook(lambda module, args, output: output.tanh())
    return layer


def remembering(x, m):
    m.latest = x
    m.history.append(x.detach().mean((2, 3)))
    return x + m.history[0].mean()


def checking(x, m):
    if not torch.isfinite(x).all():
        raise ValueError("not finite")
    return x


def filling_slices(x, m):
    canvas, totals = torch.zeros(x.shape, dtype=x.dtype, device=x.device), x.new_zeros(2)
    canvas[:, :3], canvas[:, 3:, 1:] = x[:, 3:], x[:, :3, 1:].tanh()
    totals[0], totals[1] = x.mean(), x.square().mean()
    return canvas * totals.sum()


def queueing(x, m):
    y = x + (x.mean((2, 3)) @ m.queue.to(x.device, copy=True).t()).mean()
    m.queue[m.place : m.place + 5] = x.detach().mean((2, 3))
    m.place = (m.place + 5) % 15
    return y


def averaging(x, m):
    """As MoCo updates its key encoder."""
    m.key.weight.data = 0.9 * m.key.weight.data + 0.1 * m.query.weight.data
    with torch.no_grad():
        m.key.bias.mul_(0.9).add_(m.query.bias, alpha=0.1)
        keys = m.key(x)
    return m.query(x) * keys.tanh()


def overwriting_what_was_read(x, m):
    y = x + m.state
    m.state.mul_(0.5)
    return y + m.state


def reading_what_was_written(x, m):
    m.state.lerp_(x.detach().mean((0, 2, 3)).view(6, 1, 1), 0.5)
    return x * m.state.tolist()[2][0][0] + m.state.view(-1)[1]


def through_numpy(x, m):
    first, second = (torch.from_numpy(m.array).to(x.device) for _ in range(2))
    y = x * first.tanh() + second
    m.array += 1
    return y


def reshaping_in_place(x, m):
    return (x * 2).unsqueeze_(1).transpose_(1, 2).squeeze(2)


def logging(x, m):
    m.total = copy.deepcopy(torch.tensor(0.0)) + copy.deepcopy(x.detach().mean())
    m.text = len(f"{x.mean():.3f} {x.norm()!r}") > 20
    m.pair = torch.tensor([x.detach().min(), x.detach().max()])
    torch.save(x.detach().sum(), file := io.BytesIO())
    m.saved = torch.load(io.BytesIO(file.getvalue()))
    return x


def in_a_thread(x, m):
    with ThreadPoolExecutor(1) as pool:
        return x * pool.submit(lambda y=x.detach().mean(): float(y.tanh())).result()  # noqa: B008


def watching_the_gradient(x, m):
    x.register_hook(lambda gradient: m.norms.append(gradient.norm().item()))
    m.kept = x.tanh()
    m.kept.retain_grad()
    return m.kept


def privately_random(x, m):
    noise = torch.rand(x.shape, generator=m.generator, dtype=x.dtype)
    return x * noise.to(x.device) + torch.randn((), generator=m.generator)


def checkpointed(reentrant):
    inner = nn.Sequential(nn.Conv2d(6, 6, 1), nn.InstanceNorm2d(6), nn.Dropout())
    return Apply(lambda x, m: checkpoint(m.inner, x, use_reentrant=reentrant), inner=inner)


def _convolutions(*names):
    return {name: nn.Conv2d(6, 6, 1) for name in names}


SPLIT = {
    "a branch": lambda: Apply(lambda x, m: x if x.sum() > 0 else -x),
    "a number": lambda: Apply(lambda x, m: x + float(x.detach().norm()) * x.tanh()),
    "a finiteness check": lambda: Apply(checking),
    "Python's random": lambda: Apply(lambda x, m: x + random.random() * x.tanh()),
    "NumPy's random": lambda: Apply(lambda x, m: x + np.random.rand() * x.tanh()),  # noqa: NPY002
    "a private generator": lambda: Apply(privately_random, generator=torch.Generator()),
    "a forked generator": lambda: Apply(reseeding),
    "a counter": lambda: Apply(counting, calls=0),
    "a rebound buffer": lambda: Apply(rebinding),
    "attributes": lambda: Apply(remembering, history=[]),
    "slices": lambda: Apply(filling_slices),
    "a queue": lambda: Apply(queueing, queue=torch.ones(15, 6, dtype=torch.float64), place=0),
    "a moving average of weights": lambda: Apply(averaging, **_convolutions("key", "query")),
    "a write after a read": lambda: Apply(overwriting_what_was_read),
    "a NumPy array": lambda: Apply(through_numpy, array=np.ones((6, 1, 1))),
    "reshaping in place": lambda: Apply(reshaping_in_place),
    "logging": lambda: Apply(logging),
    "another thread": lambda: Apply(in_a_thread),
    "a tensor hook": lambda: Apply(hooking),
    "a watched gradient": lambda: Apply(watching_the_gradient, norms=[]),
    "a module hook": hooked,
    "the older spectral norm": lambda: nn.utils.spectral_norm(nn.Conv2d(6, 6, 1)),
    "a checkpoint": lambda: checkpointed(False),
    "a reentrant checkpoint": lambda: checkpointed(True),
}
PARTLY_WHOLE = {
    "a GRU": lambda: Apply(recurrent, gru=nn.GRU(6, 3, batch_first=True, bidirectional=True)),
    "a mask": lambda: Apply(lambda x, m: x - x[x > 0].mean()),
    "a weight's value": lambda: Apply(lambda x, m: x + m.weight.tolist()[0][0][0] * x.tanh()),
    "a read after a write": lambda: Apply(reading_what_was_written),
    "all the numbers": lambda: Apply(lambda x, m: x + np.median(x.detach().cpu().numpy())),
    "RReLU": nn.RReLU,
    "a diagonal": lambda: Apply(lambda x, m: (x.diagonal(0, 2, 3).mul_(2), x)[1]),
}
LAYERS = SPLIT | PARTLY_WHOLE


def in_blocks(*layers):
    def block(*inner):
        return nn.Sequential(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), nn.Dropout(0.1), *inner)

    return net(*map(block, layers), block())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_an_effect(name, route):
    plan = assert_same_world(lambda: World(in_blocks(LAYERS[name]())), 3, **ROUTES[route]).plan
    if route == "micro-batches":
        assert plan.micro_batch == 2
        assert name in PARTLY_WHOLE or plan.notes == ()


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    names=st.lists(st.sampled_from(sorted(LAYERS.keys() - {"a GRU"})), min_size=2, max_size=4),
    skips=st.lists(st.integers(0, 4), min_size=4, max_size=4),
    route=st.sampled_from(sorted(ROUTES)),
)
def test_random_mixtures_with_changing_state(names, skips, route):
    """At each step another layer is skipped, and the loss has another weight."""

    def build():
        layers, now = [LAYERS[name]() for name in names], {}

        def choose(x, m):
            return x if now["skipped"] == m.index else m.inner(x)

        return World(
            in_blocks(*(Apply(choose, inner=layer, index=i) for i, layer in enumerate(layers))),
            lambda logits, masks: cross_entropy(logits, masks) * now["weight"],
            before=lambda step: now.update(skipped=skips[step], weight=1 + step / 3),
        )

    assert assert_same_world(build, 4, **ROUTES[route]).plan.exact


def writing_to_the_batch():
    """S1."""

    def loss_fn(logits, masks):
        masks //= 2
        kept = masks < 3
        return F.cross_entropy(logits.permute(0, 2, 3, 1)[kept], masks[kept])

    model = net()
    model.register_forward_pre_hook(lambda module, args: args[0].sub_(0.5).div_(0.25))
    return World(model, loss_fn)


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.bank = torch.zeros(800_000, 3, dtype=torch.float64)

    def forward(self, logits, masks):
        means = logits.mean((2, 3))
        loss = cross_entropy(logits, masks) + (means * self.bank[:10].sum(0)).mean()
        self.bank[5:10] = self.bank[:5]
        self.bank[:5] = means.detach()
        return loss


def a_buffer_that_the_loss_reads():
    """S4."""
    layer = Apply(lambda x, m: (m.state.add_(x.detach().mean()), x)[1])
    return World(net(layer), lambda logits, masks: logits[logits > 0].mean() * layer.state.mean())


def an_attribute_that_appears():
    """S5."""
    omegaconf = pytest.importorskip("omegaconf")
    config, holder = omegaconf.OmegaConf.create({"train": {"aux": {"w": 0.5}}}), nn.Module()

    def loss_fn(logits, masks):
        aux = logits.square().mean() if hasattr(holder, "aux") else 0
        return cross_entropy(logits, masks) + config.train.aux.w * aux

    def before(step):
        config.train.aux.w = 0.5 + step // 3
        if step == 2:
            holder.aux = True

    return World(net(), loss_fn, before=before)


def gradient_reversal():
    """S6."""
    now = {"calls": 0}

    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            now["calls"] += 1
            return -now["strength"] * gradient

    model = net(Apply(lambda x, m: Reversal.apply(x)))
    return World(model, before=lambda step: now.update(strength=step + 0.5), seen=now)


def hooks_that_collect():
    """S7."""
    maps, count = [], [0]

    def collect(module, args, output):
        count[0] += 1
        maps.append(output * count[0])

    def loss_fn(logits, masks):
        loss = logits[logits > 0].mean() + sum(each.square().mean() for each in maps)
        return loss + maps.pop().mean()

    model = in_blocks(nn.Tanh(), nn.Tanh())
    for block in model[2:4]:
        block.register_forward_hook(collect)
    return World(model, loss_fn, before=lambda step: maps.clear(), seen=(maps, count))


def clamping_accumulated_gradients():
    """S10."""

    def clamp(weight):
        weight.grad.clamp_(-0.01, 0.01)

    model = net()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(clamp)
    return World(model, zeroes_gradients=False)


class Penalised(nn.Module):
    """S11: an R1 penalty."""

    def __init__(self):
        super().__init__()
        self.body = net(nn.Softplus())

    def forward(self, x):
        x.requires_grad_()
        scores = self.body(x)
        (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return scores.mean() + gradient.square().mean()


def a_cached_table():
    """S13."""

    @functools.lru_cache
    def table(side):
        canvas = torch.zeros(side, dtype=torch.float64)
        canvas[1:] = torch.arange(1, side)
        return canvas

    @torch.autocast("cpu", enabled=False)
    def add(x, m):
        return x * table(x.shape[-1])

    return World(net(Apply(add)), seen=lambda: table(12))


WORLDS = {
    "writing to the batch": writing_to_the_batch,
    "a memory bank": lambda: World(net(), Bank()),
    "a buffer that the loss reads": a_buffer_that_the_loss_reads,
    "an attribute that appears": an_attribute_that_appears,
    "gradient reversal": gradient_reversal,
    "hooks that collect": hooks_that_collect,
    "two RReLUs": lambda: World(in_blocks(nn.RReLU(), nn.RReLU())),
    "clamping accumulated gradients": clamping_accumulated_gradients,
    "an R1 penalty": lambda: World(Penalised(), None, lambda step: (batch(seed=step)[0], None)),
    "a cached table": a_cached_table,
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", WORLDS)
def test_a_training_habit(name, route):
    plan = assert_same_world(WORLDS[name], **ROUTES[route]).plan
    assert route != "micro-batches" or plan.micro_batch == 2


def test_a_retained_gradient_is_real():
    layer, twin = (Apply(watching_the_gradient, norms=[]) for _ in range(2))
    model, other = net(layer), net(twin)
    other.load_state_dict(model.state_dict())
    Autoscaler(model, cross_entropy, micro_batch=2).backward(*batch())
    cross_entropy(other(batch()[0]), batch()[1]).backward()
    assert type(layer.kept.grad) is torch.Tensor
    torch.testing.assert_close(layer.kept.grad, twin.kept.grad)


def test_a_tensor_changed_after_it_was_saved_is_refused_as_torch_refuses_it():
    auto = Autoscaler(net(Apply(lambda x, m: x.exp().add_(1))), cross_entropy, micro_batch=2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        auto.backward(*batch())


def test_an_error_in_the_code_leaves_real_tensors_and_is_raised_once():
    maps, calls = [], []

    def failing(logits, masks):
        calls.append(1)
        raise KeyError("mine")

    model, (inputs, targets) = net(), batch()
    model[0].register_forward_hook(lambda module, args, output: maps.append(output))
    with pytest.raises(KeyError, match="mine"):
        Autoscaler(model, failing, micro_batch=2).backward(inputs, targets)
    assert (calls, type(maps[0]), int(model[1].num_batches_tracked)) == ([1], torch.Tensor, 0)
    torch.testing.assert_close(maps.pop(), model[0](inputs))


def test_a_transform_of_torch_func_is_recorded():
    def slope(x, m):
        return x + torch.func.grad(lambda y: y.sin().sum())(x)

    auto = assert_same_world(lambda: World(net(Apply(slope))), 2, micro_batch=2)
    assert_fully_split(auto.plan, 2)


def in_compiled_code(x, m):
    """This reads the values as a C++ extension does, without an operator."""
    return x * torch.from_dlpack(torch.to_dlpack(x.detach())).tanh()


def test_code_that_refuses_shadows_runs_eagerly():
    plan = assert_same_world(lambda: World(net(Apply(in_compiled_code))), 2, budget="min").plan
    assert "runs eagerly" in plan.notes[0]
    with pytest.raises(ValueError, match=r"micro_batch=2 needs a model .* exact=False"):
        Autoscaler(net(Apply(in_compiled_code)), cross_entropy, micro_batch=2).backward(*batch())


def test_an_overflow_repeats_the_program_and_not_the_code():
    layer, (inputs, targets) = Apply(lambda x, m: (m.seen.append(1), x)[1], seen=[]), batch()
    auto = Autoscaler(net(layer).float(), cross_entropy, micro_batch=2, precision="fp16")
    auto.load_state_dict({"format": 1, "loss_scale": 2.0**24, "clean_steps": 0})
    auto.backward(inputs.float(), targets)
    assert (layer.seen, auto.skipped) == ([1], False)
    assert auto.state_dict()["loss_scale"] < 2.0**24
    assert_fully_split(auto.plan, 2)


def test_a_plain_step_that_overflows_is_repeated_on_the_batch_as_it_was():
    model, (inputs, targets) = net().float(), batch()
    model.register_forward_pre_hook(lambda module, args: args[0].div_(2))
    auto = Autoscaler(model, cross_entropy, precision="fp16")
    auto.backward(inputs.float(), targets)
    auto.load_state_dict({"format": 1, "loss_scale": 2.0**24, "clean_steps": 0})
    auto.backward(halved := inputs.float(), targets)
    assert auto.state_dict()["loss_scale"] < 2.0**24
    assert torch.equal(halved, inputs.float() / 2)


def collecting(x, m):
    m.terms.append(x.square().mean())
    return x


class Collecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = net(Apply(collecting))

    def forward(self, x, terms):
        self.body[2].terms = terms
        return self.body(x)


@pytest.mark.parametrize("wraps", [False, True])
def test_the_model_fills_the_callers_own_list(wraps):
    (inputs, masks), model, terms = batch(), Collecting().double(), []
    twin = copy.deepcopy(model)

    def loss_fn(logits, masks):
        return cross_entropy(logits, masks) + terms.pop()

    expected = state_of(plain_step(twin, loss_fn, (inputs, terms), masks), twin)
    if wraps:
        loss = plain_step(wrap(model, micro_batch=2), loss_fn, (inputs, terms), masks)
    else:
        loss = Autoscaler(model, loss_fn, micro_batch=2).backward((inputs, terms), masks)
    assert_same(state_of(loss, model), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_a_penalty_on_the_inputs_gradient(route):
    def penalty(logits, inputs):
        return torch.autograd.grad(logits.sum(), inputs, create_graph=True)[0].square().mean()

    def given(step):
        return (batch(seed=step)[0].requires_grad_(),) * 2

    assert_same_world(lambda: World(net(), penalty, given), 2, **ROUTES[route])


def test_a_numpy_view_sees_a_write_at_once():
    def build():
        view = (total := torch.zeros(3, dtype=torch.float64)).numpy()

        def loss_fn(logits, masks):
            total.add_(logits.detach().mean((0, 2, 3)))
            return cross_entropy(logits, masks) * (1 + view.sum())

        return World(net(), loss_fn, seen=total)

    assert_same_world(build, 2, micro_batch=2)


def test_a_target_keeps_its_metadata():
    monai, (inputs, masks) = pytest.importorskip("monai"), batch()
    masks = monai.data.MetaTensor(masks, affine=2 * torch.eye(4))

    def loss_fn(logits, masks):
        return (cross_entropy(logits, masks) * masks.affine[0, 0]).as_subclass(torch.Tensor)

    assert_fully_split(assert_parity(net(), loss_fn, inputs, masks, micro_batch=2).plan, 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_part():
    def build():
        return World(net(torch.jit.script(nn.Sequential(nn.Conv2d(6, 6, 1).double(), nn.Tanh()))))

    assert assert_same_world(build, 3, micro_batch=2).plan.micro_batch == 2


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_predicts_its_padding_as_in_the_plain_call():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [4], [3]])
    inputs = {"src": torch.randn(3, 6, 4), "src_key_padding_mask": padding}
    with torch.no_grad():
        torch.testing.assert_close(Autoscaler(encoder).predict(inputs), encoder(**inputs))
