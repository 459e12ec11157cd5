import os

import pytest

from aquaserve.system import machine


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "450000 100000\n"}, 4),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"self": "0::/job/step\n", "job/cpu.max": "200000 100000\n", "job/step/cpu.max": "max 100000\n"}, 2),
    ],
)
def test_threads_follow_the_containers_quota(cgroup, files, cores):
    cgroup(files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3900\n"},
        {"memory.max": "max\n", "memory.high": "5000\n", "memory.stat": "anon 1000\n"},
        {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_cache 3900\ntotal_rss 1000\n"},
        {"self": "0::/job/step\n", "job/memory.max": "5000\n", "job/memory.stat": "anon 600\nshmem 400\n"},
        {"self": "5:cpu,cpuacct:/other\n4:memory:/job\n", "memory/job/memory.limit_in_bytes": "4000\n"},
    ],
)
def test_memory_follows_the_containers_limit_and_ignores_cached_files(cgroup, files):
    cgroup(files)
    assert machine.available_memory() == 4000
