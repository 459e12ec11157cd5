"""Turn a routed mixture of experts into an Autonomy-of-Experts model, seeded from its routers."""

import argparse
import logging
import os
import time
from pathlib import Path

from aquaserve.config.values import number

log = logging.getLogger("aquaserve")

DEFAULT_TOKENS = 65536


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, or an interrupted conversion to resume"
    )
    parser.add_argument(
        "--d-low", type=int, metavar="N", help="the width of W_down (default: what keeps the number of parameters)"
    )
    parser.add_argument("--data", type=Path, metavar="FILE", help="text to distil on (default: the model writes it)")
    parser.add_argument(
        "--tokens",
        type=number(int, 256, 1 << 24),
        default=DEFAULT_TOKENS,
        metavar="N",
        help=f"how much text to use, an eighth of it held out for the report (default: {DEFAULT_TOKENS})",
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
