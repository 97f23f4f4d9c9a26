"""How much memory the host has."""

import os
from contextlib import suppress
from pathlib import Path

_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    (
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
        "/sys/fs/cgroup/memory/memory.stat",
        "total_rss",
    ),
)
_PINNED_SHARE = 0.4
"""Windows pins at most half of the memory, and a loader needs some of that."""


def processes_here() -> int:
    """Return how many of torchrun's processes share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def pinnable_bytes() -> int:
    """Return how much of the host's memory this process may pin for offload."""
    return int(host_memory()[1] * _PINNED_SHARE) // processes_here()


def host_memory() -> tuple[int, int]:
    """The available and the total bytes, within a container's limit if there is one."""
    available, total = _machine_memory()
    for limit_file, stat_file, key in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):
            limit = int(Path(limit_file).read_text())
            return min(available, limit - read_counter(stat_file, key)), min(total, limit)
    return available, total


def _machine_memory() -> tuple[int, int]:
    try:
        available, total = (
            read_counter("/proc/meminfo", key) for key in ("MemAvailable", "MemTotal")
        )
    except (OSError, KeyError):
        import psutil  # Only here, so that on Linux the autoscaler runs wherever torch does.

        memory = psutil.virtual_memory()
        return memory.available, memory.total
    return available, total


def read_counter(path: str, key: str) -> int:
    """Return a count of bytes from one of the kernel's files of `key: number [kB]` lines."""
    for line in Path(path).read_text().splitlines():
        name, *rest = line.replace(":", " ").split()
        if name == key:
            return int(rest[0]) * (1024 if rest[1:] == ["kB"] else 1)
    raise KeyError(key)
