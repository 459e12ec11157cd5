"""Turn a routed mixture of experts into an Autonomy-of-Experts model, seeded from its routers."""

import argparse
import logging
import os
import time
from pathlib import Path

from aquaserve.config.values import number

log = logging.getLogger("aquaserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, or an interrupted conversion to resume"
    )
    parser.add_argument(
        "--d-low", type=int, metavar="N", help="the width of W_down (default: the full rank, which loses nothing)"
    )
    parser.add_argument("--data", type=Path, metavar="FILE", help="text to fit on (default: the model writes it)")
    parser.add_argument(
        "--tokens",
        type=number(int, 256, 1 << 24),
        metavar="N",
        help="how much text, an eighth of it held out for the report (default: 8192, or 65536 to cut the rank)",
    )


def run(args: argparse.Namespace) -> int:
    # torch reads this once. Without huge pages, faulting in each large temporary costs as much as computing it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from aquaserve.models.loading.hub import locate
    from aquaserve.moe.convert import METHOD, REPORT, convert

    start = time.monotonic()
    report = convert(args.model, locate(args.model), args.out, args.d_low, args.tokens, args.data)
    log.info("Converted in %.0f s. The figures below are also in %s.", time.monotonic() - start, args.out / REPORT)
    print(f"{report}\n\n{METHOD}")
    return 0
