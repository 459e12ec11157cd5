import errno
import fcntl
import hashlib
import os
import random
import resource
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from aquaserve.kv_cache import disk
from aquaserve.kv_cache.disk import DiskStore
from aquaserve.system.errors import UserError
from tests.server.live_server import eventually

DATA_BYTES = 30_000
FILE_BYTES = DATA_BYTES + 56

CHILD = f"""
import hashlib, os, resource, signal, sys
from pathlib import Path
from aquaserve.kv_cache.disk import DiskStore
key = lambda number: hashlib.sha256(b"%d" % number).digest()
page = lambda number: hashlib.shake_128(key(number)).digest({DATA_BYTES})
store = DiskStore(Path(sys.argv[1]), int(sys.argv[2]))
die = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
"""


def key(number):
    return hashlib.sha256(b"%d" % number).digest()


def page(number):
    return hashlib.shake_128(key(number)).digest(DATA_BYTES)


def path(folder, number):
    return folder / "aquaserve-kv" / f"{key(number).hex()}.page"


def filled(folder, numbers, room=10):
    store = DiskStore(folder, room * FILE_BYTES)
    for number in numbers:
        store.put(key(number), page(number))
    return store


def held(folder, among=100):
    """Looks without marking anything as used."""
    return [number for number in range(among) if path(folder, number).exists()]


def on_disk(folder):
    sizes = [file.stat().st_size for file in (folder / "aquaserve-kv").iterdir() if file.name != "ledger"]
    return len(sizes), sum(sizes)


@contextmanager
def child(folder, room, script):
    command = [sys.executable, "-c", CHILD + script, folder, str(room * FILE_BYTES)]
    root = Path(disk.__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def locked(folder):
    with open(folder / "aquaserve-kv" / "ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        yield


@pytest.fixture
def listings(monkeypatch):
    """The length of each listing of the folder."""
    lengths, listdir = [], os.listdir

    def counting(folder):
        names = listdir(folder)
        if isinstance(folder, int):
            lengths.append(len(names))
        return names

    monkeypatch.setattr(os, "listdir", counting)
    return lengths


def test_pages_outlive_a_restart_and_an_absent_one_is_a_quiet_miss(tmp_path, caplog):
    folder = tmp_path / "not" / "yet"
    filled(folder, [0]).put(key(1), memoryview(page(1)).cast("H", (100, 150)))
    store = filled(folder, [])
    assert store.usage() == on_disk(folder) == (2, 2 * FILE_BYTES)
    assert [store.get(key(number)) for number in range(3)] == [page(0), page(1), None]
    assert type(store.get(key(0))) is bytearray
    assert not caplog.records


def test_version_1_is_read_and_written_byte_for_byte(tmp_path):
    name = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
    literal = b"AQUAPAGE\x01\0\0\0" + bytes.fromhex(name) + b"\x05\0\0\0\0\0\0\0" + b"\x58\x07\xa3\xb1" + b"hello"
    file = tmp_path / "aquaserve-kv" / f"{name}.page"
    file.parent.mkdir(0o700)
    file.write_bytes(literal)
    store = DiskStore(tmp_path, 1000)
    assert store.get(bytes(range(32))) == b"hello"
    file.unlink()
    store.put(bytes(range(32)), b"hello")
    assert file.read_bytes() == literal


def test_a_newer_version_is_a_miss_that_reading_leaves_alone(tmp_path, caplog):
    filled(tmp_path, [])
    newer = b"AQUAPAGE\x02\0\0\0 any layout"
    path(tmp_path, 0).write_bytes(newer)
    assert filled(tmp_path, [1]).get(key(0)) is None
    assert path(tmp_path, 0).read_bytes() == newer
    assert "newer release" in caplog.text


def test_storing_a_page_again_only_marks_it_used_and_waits_for_no_writer(tmp_path, caplog):
    store = filled(tmp_path, [0, 1], room=2)
    with locked(tmp_path):
        store.put(key(0), page(99))
    store.put(key(2), page(2))
    assert (held(tmp_path), store.get(key(0))) == ([0, 2], page(0))
    assert not caplog.records


@pytest.mark.parametrize("umask", [0, 0o277])
def test_the_folder_and_its_files_are_private_whatever_the_umask(tmp_path, umask):
    previous = os.umask(umask)
    try:
        filled(tmp_path, [0])
    finally:
        os.umask(previous)
    assert sorted(stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*")) == [0o600, 0o600, 0o700]


def test_a_folder_that_was_opened_to_the_group_is_closed_again(tmp_path):
    filled(tmp_path, [0])
    (tmp_path / "aquaserve-kv").chmod(0o2770)
    assert filled(tmp_path, []).get(key(0)) == page(0)
    assert stat.S_IMODE((tmp_path / "aquaserve-kv").stat().st_mode) == 0o700


@pytest.mark.parametrize("cause", ["symbolic link", "another user", "anyone can write", "not a directory"])
def test_a_folder_that_is_not_ours_alone_is_refused_at_start_up_and_unused_later(tmp_path, monkeypatch, caplog, cause):
    store, own = filled(tmp_path, [0]), tmp_path / "aquaserve-kv"
    if cause == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: own.stat().st_uid + 1)
    elif cause == "anyone can write":
        own.chmod(0o777)
    elif cause == "symbolic link":
        own.symlink_to(own.rename(tmp_path / "elsewhere"))
    else:
        shutil.rmtree(own)
        own.touch()
    with pytest.raises(UserError, match=f"aquaserve-kv: .*{cause}"):
        filled(tmp_path, [])
    store.put(key(1), page(1))
    assert store.get(key(0)) is None
    assert 1 not in held(tmp_path)
    assert cause in caplog.text


def test_a_folder_that_cannot_be_made_is_refused_with_the_cause(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="not a directory"):
        filled(tmp_path / "file" / "cache", [])


def test_what_is_not_ours_is_neither_counted_nor_deleted(tmp_path):
    tmp_path.chmod(0o755)
    filled(tmp_path, [])
    path(tmp_path, 0).mkdir()
    others = [tmp_path / path(tmp_path, 1).name, tmp_path / "aquaserve-kv" / "notes.page", path(tmp_path, 0) / "inner"]
    for other in others:
        other.write_text("mine")
    path(tmp_path, 1).symlink_to(others[0])
    assert filled(tmp_path, [], room=0).usage() == (0, 0)
    assert filled(tmp_path, range(6), room=2).usage() == (2, 2 * FILE_BYTES)
    assert [file.read_text() for other in others for file in tmp_path.rglob(other.name)] == ["mine"] * 3
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_stores_that_share_a_folder_evict_exactly_the_least_recently_used(tmp_path):
    rng, stores, order = random.Random(0), [filled(tmp_path, [], room=8) for _ in range(2)], []
    for _ in range(600):
        store, action, numbers = rng.choice(stores), rng.choice(["put", "get", "touch"]), [rng.randrange(20)]
        if action == "put":
            store.put(key(numbers[0]), page(numbers[0]))
        elif action == "get":
            assert store.get(key(numbers[0])) == (page(numbers[0]) if numbers[0] in order else None)
        else:
            numbers = rng.sample(range(20), 5)
            store.touch([key(number) for number in numbers])
        used = [number for number in numbers if number in order or action == "put"]
        order = [*(number for number in order if number not in used), *used][-8:]
        assert held(tmp_path, 20) == sorted(order)


def test_a_large_page_evicts_several_and_one_above_the_cap_evicts_none(tmp_path, caplog):
    store = filled(tmp_path, range(4), room=4)
    store.put(key(4), bytes(4 * FILE_BYTES))
    assert held(tmp_path) == [0, 1, 2, 3]
    assert "larger than the cap" in caplog.text
    store.put(key(4), bytes(2 * FILE_BYTES))
    assert (held(tmp_path), store.usage()) == ([3, 4], on_disk(tmp_path))


def test_a_smaller_cap_at_restart_keeps_the_most_recently_used(tmp_path):
    filled(tmp_path, range(10)).touch([key(5), key(0), key(2), key(1)])
    assert filled(tmp_path, [], room=3).usage() == (3, 3 * FILE_BYTES)
    assert held(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize("room", [20, 400])
def test_the_files_listed_for_each_put_do_not_grow_with_the_folder(tmp_path, listings, room):
    stores = [DiskStore(tmp_path, room * 57) for _ in range(2)]
    for number in range(4 * room):
        stores[number % 2].put(key(number), b"x")
    assert on_disk(tmp_path)[0] == room
    assert 0 < sum(listings) <= 2 * (4 * room)


def test_threads_get_the_right_page_or_none_and_keep_the_count(tmp_path, caplog):
    store = filled(tmp_path, [], room=5)

    def work(seed):
        rng, hits = random.Random(seed), 0
        for _ in range(100):
            stored, wanted = rng.randrange(12), rng.randrange(12)
            store.put(key(stored), page(stored))
            store.touch([key(wanted), key(stored)])
            data = store.get(key(wanted))
            assert data in (None, page(wanted))
            hits += data is not None
        return hits

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(work, range(6))) > 0
    assert store.usage() == on_disk(tmp_path) == (5, 5 * FILE_BYTES)
    assert not caplog.records


def test_two_processes_share_their_pages_and_together_never_pass_the_cap(tmp_path):
    script = """
print(flush=True)
first = int(input())
for number in range(first, first + 300):
    store.put(key(number), page(number))
    assert store.get(key(number - 100)) in (None, page(number - 100))
"""
    store = filled(tmp_path, [], room=20)
    with child(tmp_path, 20, script) as one, child(tmp_path, 20, script) as other:
        assert one.stdout.readline() == other.stdout.readline() == b"\n"
        os.write(one.stdin.fileno(), b"0\n")
        os.write(other.stdin.fileno(), b"100\n")
        while one.poll() is None or other.poll() is None:
            with locked(tmp_path):
                assert on_disk(tmp_path)[1] <= 20 * FILE_BYTES
            with suppress(subprocess.TimeoutExpired):
                (one if one.poll() is None else other).wait(0.005)
        assert one.returncode == other.returncode == 0
    numbers = held(tmp_path, 400)
    assert len(numbers) == 20
    assert all(store.get(key(number)) == page(number) for number in numbers)
    store.put(key(999), page(999))
    assert store.usage() == on_disk(tmp_path) == (20, 20 * FILE_BYTES)


DEATHS = {
    "in mid-write": "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)); signal.signal(signal.SIGXFSZ, die)",
    "before the rename": "os.rename = die",
    "after the rename": "rename = os.rename; os.rename = lambda *names, **folders: die(rename(*names, **folders))",
}


@pytest.mark.parametrize("restart", [False, True], ids=["a running server", "the next server"])
@pytest.mark.parametrize("moment", DEATHS)
def test_a_killed_writer_is_cleaned_up_after_and_the_count_heals(tmp_path, caplog, moment, restart):
    store, finished = filled(tmp_path, [0, 1]), moment == "after the rename"
    with child(tmp_path, 10, f"{DEATHS[moment]}\nstore.put(key(2), page(2))") as process:
        assert process.wait(60) == -signal.SIGKILL
    assert on_disk(tmp_path)[0] == 3
    assert (on_disk(tmp_path)[1] < 3 * FILE_BYTES) == (moment == "in mid-write")
    if restart:
        store = filled(tmp_path, [])
    assert store.get(key(2)) == (page(2) if finished else None)
    store.put(key(3), page(3))
    assert store.usage() == on_disk(tmp_path) == (3 + finished, (3 + finished) * FILE_BYTES)
    assert ("its server died" in caplog.text) != finished


def test_a_frozen_writer_costs_others_their_writes_but_not_their_start_or_their_reads(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk, "_LOCK_SECONDS", 0.01)
    filled(tmp_path, [0])
    with locked(tmp_path):
        store = filled(tmp_path, [1])
        assert (store.get(key(0)), store.get(key(1))) == (page(0), None)
    assert "keeps the folder locked" in caplog.text
    store.put(key(1), page(1))
    assert store.usage() == (2, 2 * FILE_BYTES)


def replaced_by(make):
    return lambda file: (file.unlink(), make(file))


DAMAGE = {
    "emptied": lambda file: os.truncate(file, 0),
    "cut in its header": lambda file: os.truncate(file, 15),
    "cut in its data": lambda file: os.truncate(file, FILE_BYTES - 1),
    "grown": lambda file: os.truncate(file, FILE_BYTES + 1),
    "zeroed": lambda file: file.write_bytes(bytes(FILE_BYTES)),
    "another page's": lambda file: shutil.copy(path(file.parents[1], 1), file),
    "a FIFO": replaced_by(os.mkfifo),
    "a folder": replaced_by(lambda file: (file / "inner").mkdir(parents=True)),
    "a link": replaced_by(lambda file: file.symlink_to(path(file.parents[1], 1))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_a_miss_and_a_warning_and_can_be_stored_again(tmp_path, caplog, damage):
    store = filled(tmp_path, [0, 1])
    DAMAGE[damage](path(tmp_path, 0))
    store.touch([key(0)])
    assert store.get(key(0)) is None
    assert [(record.name, record.levelname) for record in caplog.records] == [("aquaserve", "WARNING")]
    store.put(key(0), page(0))
    assert (store.get(key(0)), store.get(key(1))) == (page(0), page(1))
    for number in range(2, 30):
        store.put(key(number), page(number))
    assert (held(tmp_path), store.usage()) == (list(range(20, 30)), (10, 10 * FILE_BYTES))


def test_any_flipped_bit_is_a_miss_and_the_page_can_be_stored_again(tmp_path):
    store = DiskStore(tmp_path, 1000)
    store.put(key(0), b"hello")
    whole = path(tmp_path, 0).read_bytes()
    for bit in range(8 * len(whole)):
        path(tmp_path, 0).write_bytes((int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)))
        assert store.get(key(0)) is None
        store.put(key(0), b"hello")
        assert (store.get(key(0)), store.usage()) == (b"hello", (1, len(whole)))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_ledger_is_made_anew(tmp_path, damage):
    store = filled(tmp_path, [0, 1])
    DAMAGE[damage](tmp_path / "aquaserve-kv" / "ledger")
    store.put(key(2), page(2))
    assert store.usage() == (3, 3 * FILE_BYTES)
    assert [store.get(key(number)) for number in range(3)] == [page(0), page(1), page(2)]


def test_writes_that_fail_halfway_leave_nothing_and_warn_once_a_minute(tmp_path, monkeypatch, caplog, listings):
    store, limits = filled(tmp_path, [0]), resource.getrlimit(resource.RLIMIT_FSIZE)

    def put_on_a_full_disk(number):
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
        try:
            with monkeypatch.context() as patch:  # the limit holds for pytest's own files too
                patch.setattr(disk.logger, "propagate", False)
                patch.setattr(disk.logger, "handlers", [caplog.handler])
                store.put(key(number), page(number))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    for number in range(1, 50):
        put_on_a_full_disk(number)
    assert len(caplog.records) == len(listings) == 1
    assert store.usage() == on_disk(tmp_path) == (1, FILE_BYTES)
    monkeypatch.setattr(disk, "_WARNING_INTERVAL_SECONDS", 0)
    put_on_a_full_disk(1)
    assert len(caplog.records) == 2
    store.put(key(1), page(1))
    assert (store.get(key(0)), store.get(key(1))) == (page(0), page(1))


def test_a_server_starts_and_reads_on_a_disk_too_full_for_the_ledger(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    filled(tmp_path, [0])
    monkeypatch.setattr(os, "pwrite", full)
    store = filled(tmp_path, [1])
    assert (store.get(key(0)), store.get(key(1))) == (page(0), None)
    assert "no space left" in caplog.text


def test_a_folder_deleted_while_running_costs_misses_and_is_made_again(tmp_path, caplog):
    folder = tmp_path / "cache"
    store = filled(folder, range(10))
    shutil.rmtree(folder)
    store.touch([key(0)])
    assert store.get(key(0)) is None
    assert "could not read a page" in caplog.text
    store.put(key(0), page(0))
    assert (store.get(key(0)), store.usage()) == (page(0), (1, FILE_BYTES))
    assert stat.S_IMODE((folder / "aquaserve-kv").stat().st_mode) == 0o700


def test_the_count_heals_when_pages_are_deleted_behind_its_back(tmp_path):
    store = filled(tmp_path, range(10))
    for number in range(7):
        path(tmp_path, number).unlink()
    store.put(key(10), page(10))
    assert (held(tmp_path), store.usage()) == ([7, 8, 9, 10], (4, 4 * FILE_BYTES))


def test_pages_that_go_unused_expire_at_a_start_and_while_the_server_is_idle(tmp_path):
    writer = DiskStore(tmp_path, 2**30)
    for number in range(3):
        writer.put(key(number), page(number))
    os.utime(path(tmp_path, 0), (0, 0))
    store = DiskStore(tmp_path, 2**30, max_age=3600)
    assert [path(tmp_path, number).exists() for number in range(3)] == [False, True, True]
    assert store.usage() == (2, 2 * FILE_BYTES)
    idle = DiskStore(tmp_path, 2**30, max_age=0.2)
    writer.put(key(4), page(4))
    eventually(lambda: not list((tmp_path / "aquaserve-kv").glob("*.page")) and idle.usage() == (0, 0))
