"""Computes confidence maps and part affinity fields, and the loss against them.

They are rendered inside the loss and without branches, so the autoscaler makes them a micro-batch
at a time. `points` are batch, instances, nodes, and x and y in the input's pixels, or else NaN.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.tasks.pose.skeleton import Pair

Targets = Tensor | list[Tensor]
"""These are the points, and for a set with crowds also the input's pixels that get no loss."""

_NEAR_A_LABEL = 0.01
_TINY = 1e-12


@dataclass(frozen=True)
class Grid:
    """Holds the centres of a map's cells, in the input's pixels."""

    xs: Tensor
    ys: Tensor

    @classmethod
    def of(cls, maps: Tensor, stride: int) -> "Grid":
        rows, columns = (
            torch.arange(n, dtype=maps.dtype, device=maps.device) for n in maps.shape[-2:]
        )
        return cls((columns + 0.5) * stride - 0.5, ((rows + 0.5) * stride - 0.5)[:, None])

    def offsets(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cells' offsets along x and y from places of shape (batch, channels, 2)."""
        return self.xs - places[..., 0, None, None], self.ys - places[..., 1, None, None]


def confidence_maps(points: Tensor, grid: Grid, sigma: float) -> Tensor:
    """Return the highest of the instances' Gaussians for each node. `sigma` is in pixels."""
    maps: Tensor | None = None
    for instance in points.unbind(1):
        across, down = ((-((d / sigma) ** 2) / 2).exp() for d in grid.offsets(_filled(instance)))
        own = across * (down * _labelled(instance))
        maps = own if maps is None else torch.maximum(maps, own)
    assert maps is not None
    return maps


def affinity_fields(points: Tensor, limbs: list[Pair], grid: Grid, sigma: float) -> Tensor:
    """Return each limb's x and y in turn, summed over the instances."""
    fields = torch.zeros((), dtype=grid.xs.dtype, device=points.device)
    for starts, ends in zip(*(ends.unbind(1) for ends in _limb_ends(points, limbs)), strict=True):
        along = _filled(ends) - _filled(starts)
        length = along.square().sum(-1, keepdim=True).sqrt()
        unit = (along / length.clamp(min=_TINY))[..., None, None]
        dx, dy = grid.offsets(_filled(starts))
        passed = torch.minimum(
            (dx * unit[:, :, 0] + dy * unit[:, :, 1]).clamp(min=0), length[..., None]
        )
        squared = (dx - passed * unit[:, :, 0]) ** 2 + (dy - passed * unit[:, :, 1]) ** 2
        strength = (-((squared / sigma) ** 2) / 2).exp() * (_labelled(starts) & _labelled(ends))
        fields = fields + (strength[:, :, None] * unit).flatten(1, 2)
    return fields


def _limb_ends(points: Tensor, limbs: list[Pair]) -> tuple[Tensor, Tensor]:
    starts, ends = (torch.tensor(nodes, device=points.device) for nodes in zip(*limbs, strict=True))
    return points.index_select(2, starts), points.index_select(2, ends)


def _labelled(places: Tensor) -> Tensor:
    return ~places[..., 0, None, None].isnan()


def _filled(places: Tensor, value: float = 0.0) -> Tensor:
    return torch.where(places.isnan(), value, places)


def _unknown(points: Tensor, missing: Tensor, grid: Grid, reach: float) -> Tensor:
    """Return by channel the cells within reach of an animal that lacks that channel's label."""
    middles = (_filled(points, 1e6).amin(2) + _filled(points, -1e6).amax(2)) / 2
    missing = missing & _labelled(points).any(2, keepdim=True)
    unknown: Tensor | None = None
    for middle, lacks in zip(middles.unbind(1), missing.unbind(1), strict=True):
        dx, dy = grid.offsets(middle[:, None])
        own = (dx**2 + dy**2 <= reach**2) & lacks
        unknown = _either(unknown, own)
    assert unknown is not None
    return unknown


@dataclass(frozen=True)
class HardMining:
    """Adds loss on the channels that the batch gets worst, as SLEAP's hard keypoint mining does."""

    weight: float
    ratio: float
    least: int
    most: int | None

    def __call__(self, errors: Tensor) -> Tensor:
        losses = errors.square().mean((0, 2, 3))
        order = losses.detach().sort(descending=True, stable=True).indices
        count = (losses >= self.ratio * losses.min()).sum().clamp(min=self.least)
        count = count.clamp(max=min(self.most or len(losses), len(losses)))
        is_hard = torch.arange(len(losses), device=losses.device) < count
        return self.weight * (losses.gather(0, order) * is_hard).sum() / count


@dataclass(eq=False)
class PoseLoss(nn.Module):
    """Sums the mean squared errors of the heads."""

    stride: int
    sigma: float
    """It is measured in cells."""
    ignore_missing: bool
    limbs: list[Pair]
    paf_stride: int
    paf_sigma: float
    reach: float | None
    """Among several animals, a missing point gets no loss within this distance of its own."""
    paf_weight: float = 1.0
    mining: HardMining | None = None
    peak_weight: float = 0.0
    """A cell counts 1 plus this times its target, or the empty cells would drown the few others."""

    def __post_init__(self) -> None:
        super().__init__()

    def forward(self, output: list[Tensor], targets: Targets) -> Tensor:
        points, unlabelled = (targets, None) if isinstance(targets, Tensor) else targets
        grid = Grid.of(output[0], self.stride)
        maps = confidence_maps(points, grid, self.sigma * self.stride)
        unknown = _cells(unlabelled, self.stride)
        if self.ignore_missing and self.reach is not None:
            unknown = _either(unknown, _unknown(points, ~_labelled(points), grid, self.reach))
        counted = None if unknown is None else ~unknown | (maps > _NEAR_A_LABEL)
        if self.ignore_missing and self.reach is None:
            present = _labelled(points[:, 0])
            counted = present if counted is None else present & counted
        errors = output[0] - maps
        if self.peak_weight:
            errors = errors * (1 + self.peak_weight * maps).sqrt()
        loss = self._of_errors(errors, counted)
        if not self.limbs:
            return loss
        return loss + self.paf_weight * self._of_fields(output[1], points, unlabelled)

    def _of_errors(self, errors: Tensor, counted: Tensor | None) -> Tensor:
        loss = _mean_squared(errors, counted)
        if self.mining is None:
            return loss
        return loss + self.mining((errors if counted is None else errors * counted).flatten(1, -3))

    def _of_fields(self, predicted: Tensor, points: Tensor, unlabelled: Tensor | None) -> Tensor:
        grid, unknown = Grid.of(predicted, self.paf_stride), _cells(unlabelled, self.paf_stride)
        fields = affinity_fields(points, self.limbs, grid, self.paf_sigma)
        errors, fields = (x.unflatten(1, (-1, 2)) for x in (predicted - fields, fields))
        if self.ignore_missing and self.reach is not None:
            starts, ends = _limb_ends(points, self.limbs)
            lacking = ~(_labelled(starts) & _labelled(ends))
            unknown = _either(unknown, _unknown(points, lacking, grid, self.reach))
        if unknown is None:
            return self._of_errors(errors, None)
        return self._of_errors(
            errors, (~unknown | (fields.abs().amax(2) > _NEAR_A_LABEL))[:, :, None]
        )


def _cells(pixels: Tensor | None, stride: int) -> Tensor | None:
    """Return the cells that hold any of the pixels."""
    return None if pixels is None else F.max_pool2d(pixels.float(), stride) > 0


def _either(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first | second


def _mean_squared(errors: Tensor, counted: Tensor | None) -> Tensor:
    if counted is None:
        return errors.square().mean()
    count = counted.sum() * (errors.numel() // counted.numel())
    return (errors * counted).square().sum() / count.clamp(min=1)
