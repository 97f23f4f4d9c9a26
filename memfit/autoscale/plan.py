"""A plan as the user sees it."""

from dataclasses import asdict, dataclass
from typing import Any


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.9995:
            digits = ".3g" if count < 999.5 * size else ".0f"
            return f"{count / size:{digits}} {unit}"
    return f"{count:.0f} bytes"


@dataclass(frozen=True)
class Plan:
    """Says how a step is run. It decides the cost and, if `exact`, nothing of the result."""

    batch_size: int
    micro_batch: int
    """This is the smallest that any stage uses."""
    peak_bytes: int
    """This is a prediction."""
    plain_peak_bytes: int
    """Predicted for the whole batch in one pass."""
    budget_bytes: int
    exact: bool = True
    stages: int = 1
    recomputed: int = 0
    """Operators that run a second time."""
    offloaded_bytes: int = 0
    tile: tuple[int, ...] | None = None
    """For a prediction in bands, this is the size of the thinnest."""
    autocast: str | None = None
    relative_time: float | None = None
    """This is an estimate, against the plain step."""
    processes: int = 1
    """The batch is that of all of them together, and the memory that of each."""
    notes: tuple[str, ...] = ()
    bands: int = 1
    """No stage cuts a sample into more."""
    offloaded_weight_bytes: int = 0
    """So many bytes of weights stay on the host, with their gradients and optimiser state."""
    host_bytes: int = 0
    """All that is offloaded takes at most this much host memory, or for a CPU scratch space."""
    transferred_bytes: int = 0
    """So many cross the bus in a step, in both directions together."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"notes": list(self.notes)}

    @property
    def means(self) -> str:
        parts = [f"{self.processes} processes"] if self.processes > 1 else []
        count = -(-self.batch_size // (self.micro_batch * self.processes))
        if count > 1:
            parts.append(f"gradient accumulation {count} × {self.micro_batch}")
        if self.bands > 1:
            parts.append(f"up to {self.bands} bands")
        if self.recomputed:
            parts.append("activation checkpointing")
        if self.offloaded_bytes:
            parts.append(f"offload of {format_bytes(self.offloaded_bytes)}")
        if self.offloaded_weight_bytes:
            parts.append(f"{format_bytes(self.offloaded_weight_bytes)} of weights on the host")
        parts = parts or ["the whole batch at once"]
        if self.autocast:
            parts.append(f"{self.autocast} autocast")
        return ", ".join(parts)

    def __str__(self) -> str:
        result = f"exactly that of batch {self.batch_size}" if self.exact else "NOT EXACT"
        peak, plain = format_bytes(self.peak_bytes), format_bytes(self.plain_peak_bytes)
        memory = f"{peak} predicted, of a budget of {format_bytes(self.budget_bytes)}"
        if self.plain_peak_bytes > 1.05 * self.peak_bytes:
            saving = self.plain_peak_bytes / self.peak_bytes
            memory += f"; the plain step needs {plain}, {saving:.1f} times as much"
        lines = [f"Plan: {self.means}", f"  result: {result}", f"  memory: {memory}"]
        if self.offloaded_weight_bytes:
            host, moved = format_bytes(self.host_bytes), format_bytes(self.transferred_bytes)
            lines.append(f"  host:   {host}, with {moved} transferred in a step")
        if self.relative_time is not None:
            lines.append(f"  time:   about {self.relative_time:.2f} times the plain step's")
        return "\n".join(lines + [f"  note:   {note}" for note in self.notes])
