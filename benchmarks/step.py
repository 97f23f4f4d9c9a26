"""Sets a step's memory against its time: memfit at each budget, and the other ways to save."""

import math
import sys

from benchmarks import measure
from benchmarks.cases import Problem, Variant
from benchmarks.session import Session
from memfit.autoscale.device.torch_private import has_bf16_instructions

_PEERS = {
    "Plain, channels-last": Variant("channels-last"),
    "Accumulation, 2 at a time": Variant("accumulation", {"micro_batch": 2}),
    "Checkpointing, outer blocks": Variant("checkpointing", {"outer_only": True}),
    "Checkpointing, every block": Variant("checkpointing"),
    "Checkpointing with offload": Variant("checkpointing", {"offload": True}),
    "torch.compile, budget 0.5": Variant("compile", {"share": 0.5}),
}
_COLUMNS = {"Step": "", "Peak, MiB": ",.0f", "Times less": ".2f", "Time": ".2f"}


def hardnet(session: Session) -> None:
    _compare(session, "hardnet", {4: math.inf, 7: math.inf, 12: 1.35}, {20: 1.4})


def unet(session: Session) -> None:
    _compare(session, "unet-resnet34", {4: math.inf, 6: 1.3}, {16: 1.35})


def deeplab(session: Session) -> None:
    _compare(session, "deeplabv3plus-resnet50", {4: math.inf, 8: 1.5}, {})


def _compare(session: Session, model: str, *targets: dict[int, float]) -> None:
    """The targets, without offload and with it, map a saving to the most time that it may take."""
    session.columns = _COLUMNS | {"FLOPs": ".2f", "Calls": ",", "Gradient error": ".1g"}
    problem = Problem(model, 16, 512, session.device, session.precision)
    plain, variants, most_time = measure.memory(problem, Variant("plain")).peak, dict(_PEERS), {}
    for offload, savings in zip((False, True), targets, strict=True):
        for less, time in savings.items():
            name = f"memfit{' with offload' * offload}, 1/{less}"
            budget = plain // less + measure.context_bytes(problem)
            variants[name] = Variant("memfit", {"budget": budget, "offload": offload})
            most_time[name] = time
    variants = {"Plain": Variant("plain"), **dict(session.chosen(variants))}
    times = measure.times(problem, list(variants.values()))
    for (name, variant), taken in zip(variants.items(), times, strict=True):
        peak = plain if name == "Plain" else measure.memory(problem, variant).peak
        time, flops = taken.step / times[0].step, taken.flops / times[0].flops
        calls = None if variant.method == "compile" else taken.calls
        error = None if name == "Plain" else measure.gradient_error(problem, variant)
        row = name, peak / 2**20, plain / peak, time, flops, calls, error
        session.add(*row, meets_target=time <= most_time.get(name, math.inf))


_IN_16_BITS = {
    "FC-HarDNet-70": ("hardnet", "memfit", [(4, False, 1.0), (10, False, 1.35), (20, True, 1.5)]),
    "UNet, ResNet-34": ("unet-resnet34", "memfit", [(4, False, 1.1)]),
    "SegFormer-B0, `wrap`": ("segformer-b0", "wrap", [(8, True, 1.2)]),
}
"""Each row has a saving, whether it may offload, and the most time that it may take."""


def in_16_bits(session: Session) -> None:
    """The time is against the faster of the plain step's two layouts."""
    if session.device == "cpu" and not has_bf16_instructions():
        sys.exit("This processor only emulates bf16. `cards` counts a GPU's work in 16 bits.")
    session.columns = _COLUMNS
    for name, (model, method, rows) in session.chosen(_IN_16_BITS):
        problem = Problem(model, 16, 512, session.device, session.precision or "bf16")
        plain = measure.memory(problem, Variant("plain")).peak
        context = measure.context_bytes(problem)
        ours = [Variant(method, dict(budget=plain // n + context, offload=o)) for n, o, _ in rows]
        layouts = Variant("plain"), Variant("channels-last")
        usual, other, *times = measure.times(problem, [*layouts, *ours])
        for (less, offload, most_time), variant, taken in zip(rows, ours, times, strict=True):
            peak = measure.memory(problem, variant).peak
            time = taken.step / min(usual.step, other.step)
            row = f"{name}{' with offload' * offload}, 1/{less}", peak / 2**20, plain / peak, time
            session.add(*row, meets_target=time <= most_time and peak * less <= plain)


def wrapped(session: Session) -> None:
    """FC-HarDNet-70 is wrapped in a plain loop, with its loss outside."""
    session.columns, problem = _COLUMNS, Problem("hardnet", 16, 512, session.device)
    plain, context = measure.memory(problem, Variant("plain")).peak, measure.context_bytes(problem)
    cases = {
        "It fits": (Variant("wrap"), 1.02),
        "A tenth": (Variant("wrap", {"budget": plain // 10 + context}), 1.5),
        "An eighth, in a loop that keeps its logits": (
            Variant("wrap", {"budget": plain // 8 + context}, keeps_logits=True),
            1.5,
        ),
    }
    before, *after = measure.times(problem, [Variant("plain"), *(v for v, _ in cases.values())], 5)
    for (name, (variant, most_time)), taken in zip(cases.items(), after, strict=True):
        peak, time = measure.memory(problem, variant).peak, taken.step / before.step
        fits = peak + context <= variant.options.get("budget", math.inf)
        session.add(name, peak / 2**20, plain / peak, time, meets_target=fits and time <= most_time)
