"""How much of the machine this process may use: a container's limits count, not only the host's size."""

import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _groups(controller: str) -> list[Path]:
    """Our cgroup and all above it, since each one's limit binds. `controller` is version 1's, or empty for version 2.

    A container sees its own group as the root. A systemd service or a Slurm job sees it further down.
    """
    try:
        rows = [line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()]
    except OSError:
        rows = []
    own = next((Path(row[2].lstrip("/")) for row in rows if controller in row[1].split(",")), Path())
    return [CGROUP / controller / group for group in (own, *own.parents)]


def _numbers(path: Path) -> list[int]:
    """The integers in a cgroup file, or none if the file is absent or says that there is no limit."""
    try:
        numbers = [int(word) for word in path.read_text().split()]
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
    quotas = [_numbers(group / "cpu.max") for group in _groups("")]
    quotas += [_numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us") for group in _groups("cpu")]
    return min([cores, *(max(1, quota[0] // quota[1]) for quota in quotas if len(quota) == 2)])


def available_memory() -> int:
    """Bytes that could be allocated now. Cached files don't count as used."""
    kilobytes = _statistic(Path("/proc/meminfo"), "MemAvailable:")
    available = kilobytes * 1024 if kilobytes else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for controller, limit, kinds in (
        ("", "memory.max", ("anon", "shmem")),
        ("", "memory.high", ("anon", "shmem")),  # past which a process is throttled to a crawl
        ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        for group in _groups(controller):
            if found := _numbers(group / limit):
                used = sum(_statistic(group / "memory.stat", kind) or 0 for kind in kinds)
                available = min(available, found[0] - used)
    return max(available, 0)


def default_cache_bytes(free: int) -> int:
    """The KV cache's default size on a CPU, given the bytes of memory that are free."""
    return min(4 << 30, free // 2)
