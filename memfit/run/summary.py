"""Turns the events of a command's processes into what `memfit run` prints and reports."""

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import IO, Any

from memfit.autoscale.plan import Plan, format_bytes

_OUT_OF_REACH = (
    "memfit cannot reach a Python that is started with -I, -E or -S, with PYTHONPATH replaced "
    "(add to it: PYTHONPATH=src:$PYTHONPATH), in a container or on another machine"
)


@dataclass
class _Use:
    """Counts the calls under plans that differ at most in their bytes, and keeps the largest."""

    model: str
    kind: str
    plan: Plan
    calls: int = 0


class Summary:
    def __init__(self, events: IO[bytes], say: Callable[[str], None]) -> None:
        self._events, self._say, self._unfinished = events, say, b""
        self._counts: Counter[str] = Counter()
        self._plans: dict[int, tuple[str, str, Plan]] = {}
        self._uses: dict[Hashable, _Use] = {}
        self._peaks: dict[str, tuple[int, int]] = {}
        """For steps and for predictions, this has the highest peak with memfit and without it."""
        self._warnings: list[str] = []
        self._refusal: dict[str, Any] | None = None

    def read(self) -> None:
        """Take in the events that have come since the last time."""
        *lines, self._unfinished = (self._unfinished + self._events.read()).split(b"\n")
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:  # A full disk has cut it short.
                continue
            self._take(event.pop("event"), event)

    def finish(self) -> None:
        self.read()
        for kind, (peak, plain) in sorted(self._peaks.items(), reverse=True):
            count = self._counts[kind]
            calls = f"{count} {'training ' * (kind == 'step')}{kind}{'s' * (count != 1)}"
            saving = "as without memfit"
            if plain > 1.05 * peak:
                saving = f"{plain / peak:.1f} times less than {format_bytes(plain)} without memfit"
            self._say(f"{calls} took at most {format_bytes(peak)} by the plans' count, {saving}.")
        if self._refusal:
            least = math.ceil(self._refusal["minimum_bytes"] / 1e6)
            self._warn(f"{self._refusal['text']} Try --budget {least}MB.")
        elif not self._counts["step"]:
            self._warn(f"No training step was seen: {self._why_no_step()}.")

    def as_dict(self) -> dict[str, Any]:
        peak, plain = self._peaks.get("step", (None, None))
        return {
            "steps": self._counts["step"],
            "predictions": self._counts["prediction"],
            "peak_bytes": peak,
            "plain_peak_bytes": plain,
            "plans": [
                {"model": use.model, "kind": use.kind, "calls": use.calls, **use.plan.as_dict()}
                for use in self._uses.values()
            ],
            "warnings": self._warnings,
        }

    def _take(self, name: str, event: dict[str, Any]) -> None:
        self._counts[name] += 1
        if name == "plan":
            self._plans[event["key"]] = event["model"], event["kind"], Plan(**event["plan"])
        elif name == "call" and event["key"] in self._plans:
            self._note(*self._plans[event["key"]])
        elif name == "warning":
            self._warn(event["text"])
        elif name == "refusal":
            self._refusal = event
        elif name == "too old":
            self._warn(
                "{program} runs WITHOUT a budget: its {name} {version} is too old. Install the "
                "tool with {name} {needed} or later.".format(**event)
            )

    def _note(self, model: str, kind: str, plan: Plan) -> None:
        self._counts[kind] += 1
        peak, plain = self._peaks.get(kind, (0, 0))
        self._peaks[kind] = max(peak, plan.peak_bytes), max(plain, plan.plain_peak_bytes)
        means = plan.bands > 1, bool(plan.recomputed), bool(plan.offloaded_bytes), plan.autocast
        key = model, kind, plan.batch_size, plan.micro_batch, means
        if key not in self._uses:
            self._say(f"{model}, {kind} of batch {plan.batch_size}. {plan}")
        use = self._uses.setdefault(key, _Use(model, kind, plan))
        use.plan = max(use.plan, plan, key=lambda each: each.peak_bytes)
        use.calls += 1

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            self._say(text)

    def _why_no_step(self) -> str:
        counts = self._counts
        if counts["too old"]:
            return "the command's Python or torch is too old"
        if counts["backward"]:
            return (
                "the command trained WITHOUT a budget, since its backward passes came from no call "
                "of a torch.nn.Module with parameters. Put the network in one, and call it"
            )
        if counts["torch"]:
            return f"the command loaded torch, but made no backward pass there. {_OUT_OF_REACH}"
        if counts["python"]:
            return f"no Python that memfit reached loaded torch. {_OUT_OF_REACH}"
        return f"the command started no Python that memfit could reach. {_OUT_OF_REACH}"
