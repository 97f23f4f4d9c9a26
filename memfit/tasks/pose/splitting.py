"""Sets frames aside for validation, without parting near twins."""

from collections.abc import Sequence

from memfit.config.data import DataSettings
from memfit.data.splitting import held_out
from memfit.tasks.pose.labels import Frame

_NEAR = 3
"""Frames of one video that are no further apart than this are nearly the same picture."""


def held_out_frames(
    frames: Sequence[Frame], digests: Sequence[str], data: DataSettings
) -> set[str]:
    """A long run of consecutive frames gives its end. A short one goes to one side whole."""
    runs: list[list[tuple[Frame, str]]] = []
    pairs = sorted(
        zip(frames, digests, strict=True), key=lambda p: (p[0].sequence, p[0].index, p[0].name)
    )
    for frame, digest in pairs:
        last = runs[-1][-1][0] if runs else None
        if last is None or not _follows(frame, last):
            runs.append([])
        runs[-1].append((frame, digest))

    if data.fold is not None:
        # A run that is longer than a fold is cut into stretches of that length.
        longest = max(1, len(frames) // data.folds)
        keys = [run[at - at % longest][0].name for run in runs for at in range(len(run))]
        return held_out([frame.name for frame, _ in pairs], keys, [d for _, d in pairs], data)

    share = data.val_share
    chosen: set[str] = set()
    short: dict[str, tuple[str, str]] = {}
    for run in runs:
        if len(run) * share >= 1 or len(runs) == 1:
            count = min(max(1, round(len(run) * share)), len(run) - 1)
            chosen.update(frame.name for frame, _ in run[len(run) - count :])
        else:
            short |= {frame.name: (run[0][0].name, digest) for frame, digest in run}
    if len(short) * share >= 1 or not chosen:
        groups, own_digests = ([entry[i] for entry in short.values()] for i in (0, 1))
        chosen |= held_out(list(short), groups, own_digests, data)
    return chosen


def _follows(frame: Frame, last: Frame) -> bool:
    is_numbered = last.index >= 0
    return is_numbered and last.sequence == frame.sequence and frame.index - last.index <= _NEAR
