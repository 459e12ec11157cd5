"""How much of the machine this process may use: a container's limits count, not only the host's size."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def _numbers(name: str) -> list[int]:
    """Empty if the file is absent or says that there is no limit."""
    try:
        numbers = [int(word) for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(n >= 0 for n in numbers) else []


def _statistic(path: Path, name: str) -> int | None:
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return None
    return next((int(row[1]) for row in rows if row[:1] == [name]), None)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    return min(cores, max(1, math.floor(quota[0] / quota[1]))) if len(quota) == 2 else cores


def available_memory() -> int:
    """Bytes that could be allocated now. Cached files don't count as used."""
    kilobytes = _statistic(Path("/proc/meminfo"), "MemAvailable:")
    available = kilobytes * 1024 if kilobytes else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for limit, statistics, used in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if found := _numbers(limit):
            available = min(available, found[0] - (_statistic(CGROUP / statistics, used) or 0))
    return max(available, 0)
