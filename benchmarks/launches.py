"""Counts what the host does in a step of Llama-3.1-8B's shape, on a pretend GPU, beside the first release.

    python benchmarks/launches.py [--json]

A launch is a kernel, a copy or a graph that the engine's thread queues. Host time is that thread's CPU time, less that
spent on pretending. So it has all of our Python and Triton's, and neither torch's dispatch nor the driver's. Each
commit runs in a process of its own, and the two take turns. The exit status is 1 if a target is missed.
"""

import argparse
import gc
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "4b87c24"
BATCHES, KINDS = (1, 64, 256), ("plain", "seals", "prompt")
PAGE, PROMPT, PROMPTS = 128, 300, 12
MOST_LAUNCHES, MOST_HOST_SHARE = 20, 1 / 3
SAMPLED = {"top_p": 0.9, "repetition_penalty": 1.05}
GREEDY = {"temperature": 0}


def _engine(released: bool, folder: Path) -> tuple[Any, Any, Any]:
    """An engine with the server's defaults, and its Request and SamplingParams."""
    import torch

    if released:
        from aquaserve.engine.config import EngineConfig
        from aquaserve.engine.model import Model
        from aquaserve.engine.request import Request, SamplingParams

        from aquaserve.models.families import read_spec
    else:
        from aquaserve.config.settings import EngineConfig
        from aquaserve.models.loading.configs import read_spec
        from aquaserve.models.loading.model import Model
        from aquaserve.worker.request import Request, SamplingParams
    from random_model import LLAMA_8B, random_bundle, random_tensors, write_config

    from aquaserve.engine.engine import Engine
    from aquaserve.kernels.choose import choose_backend
    from aquaserve.models.decoder import Decoder

    torch.set_num_threads(1)
    write_config(LLAMA_8B, folder)
    model = Model(Decoder(read_spec(folder), random_tensors(LLAMA_8B, "cuda"), choose_backend("triton")), frozenset())
    bundle = random_bundle(LLAMA_8B, (4, 4)) if released else random_bundle(LLAMA_8B)
    host = {"host_bytes" if released else "kv_host_memory_bytes": 256 << 20}
    return (
        Engine(model, EngineConfig(max_num_seqs=max(BATCHES) + 1, **host), bundle, warm=True),
        Request,
        SamplingParams,
    )


def _steps(gpu: Any, parts: tuple[Any, Any, Any], batch: int, settings: dict) -> Iterator[tuple[str, Any, float]]:
    """Yields the kind, the tally and the host's seconds of each step, for streams that fill pages out of turn."""
    (engine, request, params), ids, rng = parts, count(), random.Random(str((batch, settings)))

    def add(length: int, reply: int) -> None:
        prompt = tuple(rng.choices(range(100_000), k=length))
        engine.add(request(next(ids), prompt, params(reply, ignore_eos=True, **settings)))

    def step() -> tuple[Any, float, set[int]]:
        with gpu.counting() as tally:
            began, outputs = time.thread_time(), engine.step()
            seconds = time.thread_time() - began - tally.device_seconds
        assert not any(output.error for output in outputs)
        return tally, seconds, {output.id for output in outputs}

    for _ in range(batch):
        add(rng.randrange(7 * PAGE, 8 * PAGE), 4096)
    while len(step()[2]) < batch:
        pass
    for _ in range(PAGE + 1 if batch > 1 else 4 * PAGE):
        tally, seconds, _ = step()
        yield "seals" if tally.launches["_encode_hot"] else "plain", tally, seconds
    for _ in range(PROMPTS):
        add(PROMPT, 1)
        while not {"_rotate_and_store", "index_fill_"} & (found := step())[0].launches.keys():
            time.sleep(0.002)  # its pages are being looked for in the host tier
        yield "prompt", *found[:2]
        step()
    for id in range(next(ids)):
        engine.abort(id)
    while engine.busy:
        engine.step()


def _serve(released: bool) -> None:
    """Reads a batch and settings on each line, and answers with a row for each kind of step."""
    from pretend_gpu import PretendGpu

    logging.disable(logging.WARNING)  # that the host tier lags, as pretending makes it

    gpu = PretendGpu(hollow=True)
    with tempfile.TemporaryDirectory() as folder:
        parts = _engine(released, Path(folder))
    gc.collect()
    gc.freeze()  # as the server does
    print(flush=True)
    for line in sys.stdin:
        batch, settings = json.loads(line)
        steps, rows = list(_steps(gpu, parts, batch, settings)), []
        for kind in KINDS:
            tallies, seconds = zip(*((tally, took) for name, tally, took in steps if name == kind), strict=True)
            launches = [tally.launches.total() for tally in tallies]
            rows.append(
                {
                    "batch": batch,
                    "step": kind,
                    "steps": len(tallies),
                    "launches": max(launches),
                    "median_launches": statistics.median_low(launches),
                    "blocking_copies": max(tally.blocking_copies.total() for tally in tallies),
                    "host_ms": 1e3 * statistics.median(seconds),
                }
            )
        assert not gpu.faults, gpu.faults
        print(json.dumps(rows), flush=True)


class _Commit:
    """A process that counts on one commit's code."""

    def __init__(self, tree: Path, released: bool) -> None:
        command = [sys.executable, __file__, "--serve", str(tree), *["--released"] * released]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._read()

    def _read(self) -> str:
        assert self._process.stdout
        return self._process.stdout.readline() or sys.exit("The counting process failed.")

    def count(self, batch: int, settings: dict) -> list[dict]:
        print(json.dumps([batch, settings]), file=self._process.stdin, flush=True)
        return json.loads(self._read())

    def close(self) -> None:
        self._process.communicate()


def _misses(row: dict) -> bool:
    timed = "release" in row and (row["batch"] == max(BATCHES) or row["step"] == "prompt")
    slow = timed and row["host_ms"] > MOST_HOST_SHARE * min(
        row[name]["host_ms"] for name in ("release", "release_greedy")
    )
    return slow or row["launches"] > MOST_LAUNCHES or row["blocking_copies"] > 0


def _print(rows: list[dict]) -> None:
    def cells(row: dict) -> str:
        return f"{row['median_launches']:>9}{row['launches']:>6}{row['blocking_copies']:>10}{row['host_ms']:>9.2f}"

    names = {"release": f"{RELEASE}, top-p and a penalty", "release_greedy": f"{RELEASE}, greedy"}
    names = {key: name for key, name in names.items() if key in rows[0]}
    print(" " * 13 + "".join(f"{name:>34}" for name in ("this commit, top-p and a penalty", *names.values())))
    print("batch  step  " + " launches  most  blocking  host ms" * (1 + len(names)))
    for row in rows:
        line = f"{row['batch']:>5}  {row['step']:<6}{cells(row)}" + "".join(cells(row[key]) for key in names)
        print(line + "  MISSED" * _misses(row))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print this commit's rows alone, as a list")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--released", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        # An editable install would otherwise answer for the package before any path does.
        sys.meta_path = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
        sys.path.insert(1, str(args.serve))
        os.environ["AQUASERVE_CACHE_DIR"] = (cache := tempfile.TemporaryDirectory()).name  # for made-up tiles
        with cache:
            _serve(args.released)
        return 0

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        ours, release = _Commit(ROOT, released=False), None
        if not args.json:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "aquaserve"])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            release = _Commit(Path(folder), released=True)
        for batch in BATCHES:
            rows += (found := ours.count(batch, SAMPLED))
            for name, settings in (("release", SAMPLED), ("release_greedy", GREEDY)) if release else ():
                for row, other in zip(found, release.count(batch, settings), strict=True):
                    row[name] = other
        for commit in filter(None, (ours, release)):
            commit.close()
    print(json.dumps(rows, indent=1)) if args.json else _print(rows)
    return int(any(map(_misses, rows)))


if __name__ == "__main__":
    sys.exit(main())
