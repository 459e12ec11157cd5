"""Checks the Triton kernels, calibration and the engine on a GPU, and times them. docs/gpu.md explains the table."""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # the source tree, so that nothing need be installed

PARTS = ("checks", "timings", "models", "stream", "pool-32k", "pool-128k")
SERVING_SECONDS = 560  # so that a part which is one long job still prints its rows within 10 minutes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part alone; may be repeated")
    parser.add_argument("--rehearse", action="store_true", help="run tiny shapes on the CPU, under the interpreter")
    args = parser.parse_args()
    os.environ.update(TRITON_INTERPRET=str(int(args.rehearse)), TQDM_DISABLE="1")  # both are read at import
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import torch
    import triton
    from gpu import cache, checks, dense, experts, models
    from gpu.jobs import run_jobs
    from gpu.scale import FULL, REHEARSAL
    from gpu.table import HEADER

    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU. --rehearse tries this script without one.")
    scale, began = REHEARSAL if args.rehearse else FULL, time.monotonic()
    device = "a rehearsal on the CPU, whose times mean nothing" if args.rehearse else torch.cuda.get_device_name()
    print(f"{device}; torch {torch.__version__}, Triton {triton.__version__}\n\n{HEADER}", flush=True)

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        parts: dict[str, tuple] = {
            "checks": (checks.jobs(scale), min(4, os.cpu_count() or 1)),  # mostly compiling, so several at once
            "timings": (dense.jobs(scale) + cache.jobs(scale) + experts.jobs(scale), 1),
            "models": (models.jobs(scale, Path(folder)), 1),
            "stream": (models.serving_job("one_stream", scale, Path(folder)), 1, SERVING_SECONDS),
            "pool-32k": (models.serving_job("full_pool", scale, Path(folder), scale.contexts[0]), 1, SERVING_SECONDS),
            "pool-128k": (models.serving_job("full_pool", scale, Path(folder), scale.contexts[1]), 1, SERVING_SECONDS),
        }
        for part in args.only or PARTS:
            for row in run_jobs(*parts[part]):
                rows.append(row)
                print(row, flush=True)

    failed, seconds = [row for row in rows if not row.passed], time.monotonic() - began
    print(f"\n{len(rows) - len(failed)} passed and {len(failed)} failed, in {seconds:.0f} s.", *failed, sep="\n")
    if args.json:
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        found = [{**asdict(row), "passed": row.passed} for row in rows]
        # A kernel that is wrong often gives NaN, which JSON lacks.
        found = json.loads(json.dumps(found), parse_constant=str)
        args.json.write_text(json.dumps({"device": device, **versions, "seconds": seconds, "rows": found}, indent=1))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
