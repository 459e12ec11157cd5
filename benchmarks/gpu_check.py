"""Checks the Triton kernels, calibration and the engine on a GPU, and times them. docs/gpu.md explains the table."""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # the source tree, so that nothing need be installed

PARTS = ("checks", "load", "attention", "answers", "stream", "timings", "models", "pool")  # the most telling first


def main() -> int:
    from aquaserve.config.values import QUANTIZE_AT_LOAD

    parser, began = argparse.ArgumentParser(description=__doc__), time.monotonic()
    parser.add_argument("--json", type=Path, help="also write the results to this file, as they come")
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part alone; may be repeated")
    parser.add_argument("--deadline", type=float, default=570, help="seconds after which all that is left fails")
    parser.add_argument(
        "--model", type=Path, help="the folder of a small chat model, without which `answers` is left out"
    )
    parser.add_argument("--quantization", choices=QUANTIZE_AT_LOAD, help="for `load`, `stream` and `pool`")
    parser.add_argument("--profile", action="store_true", help="also list the dearest kernels of each load")
    parser.add_argument("--rehearse", action="store_true", help="run tiny shapes on the CPU, under the interpreter")
    args = parser.parse_args()
    if "answers" in (args.only or ()) and not args.model:
        parser.error("--only answers needs --model.")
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
    if args.rehearse and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7):
        parser.error(
            "--rehearse needs Triton 3.7 or later. The interpreter of 3.6 fails with recent versions of NumPy."
        )
    scale = replace(REHEARSAL if args.rehearse else FULL, profile=args.profile, quantization=args.quantization)
    device = "a rehearsal on the CPU, whose times mean nothing" if args.rehearse else torch.cuda.get_device_name()
    print(f"{device}; torch {torch.__version__}, Triton {triton.__version__}\n\n{HEADER}", flush=True)
    report, rows = {"device": device, "torch": torch.__version__, "triton": triton.__version__}, []

    def write() -> None:
        # A kernel that is wrong often gives NaN, which JSON lacks.
        found = json.loads(json.dumps([{**asdict(row), "passed": row.passed} for row in rows]), parse_constant=str)
        draft = args.json.with_name(f"{args.json.name}.tmp")
        draft.write_text(json.dumps({**report, "seconds": time.monotonic() - began, "rows": found}, indent=1))
        draft.replace(args.json)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = {
            "checks": checks.jobs(scale),
            "load": models.job("load.measure", scale, folder),
            "attention": cache.target_jobs(scale),
            "answers": models.job("answers.measure", scale, folder, args.model) if args.model else [],
            "stream": models.job("serving.one_stream", scale, folder),
            "timings": dense.jobs(scale) + cache.jobs(scale) + experts.jobs(scale),
            "models": models.jobs(scale, folder),
            "pool": models.job("serving.full_pool", scale, folder),
        }
        for part in args.only or PARTS:
            at_once = min(12, os.cpu_count() or 1) if part == "checks" else 1  # those mostly compile
            for row in run_jobs(parts[part], at_once, began + args.deadline):
                rows.append(row)
                print(row, flush=True)
                if args.json:
                    write()
            print(f"({part} ended at {time.monotonic() - began:.0f} s)", flush=True)

    failed = [row for row in rows if not row.passed]
    print(f"\n{len(rows) - len(failed)} passed and {len(failed)} failed.", *failed, sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
