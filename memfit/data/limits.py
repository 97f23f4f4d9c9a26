"""Says how large an input may be. docs/limits.md lists the same figures."""

from memfit.errors import UserError

JSON_BYTES = 2 * 10**9
XML_BYTES = 500 * 10**6
PAGE_BYTES = 64 * 10**6
TABLE_BYTES = 256 * 10**6
"""This limits a list or a CSV file."""
LIST_LINE = 4096
LEGEND_LINE = 1000
"""Lines are measured in characters."""
SETTINGS_BYTES = 10**6
"""This limits a YAML file or a legend."""
SETTINGS_VALUES = 100_000
NESTING = 32
CLASSES = 2000
NODES = 500
BASELINE_POINTS = 10_000
OUTLINE_POINTS = 50_000
PIXELS = 2**29
VOXELS = 2**31
CHANNELS = 256
FRAME_SIDE = 32_000
"""OpenCV warps nothing much larger."""
PAGE_ASPECT = 10


def require_within(subject: object, count: float, limit: int, unit: str, remedy: str) -> None:
    if count > limit:
        raise UserError(f"{subject} has {count:,} {unit}, past the limit of {limit:,}. {remedy}")


def require_few_classes(subject: object, count: int) -> None:
    require_within(subject, count, CLASSES, "classes", "Merge some.")


def require_size(name: object, height: int, width: int, channels: int = 1) -> None:
    if height * width * max(1, channels / 4) > PIXELS:
        raise UserError(
            f"{name} is {width}x{height}, past the limit of {PIXELS:,} pixels of up to four "
            "channels. Cut it into tiles."
        )
