"""Measure each cache form's bits a value, perplexity and KL divergence on a text."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from aquaserve.cli import bundles, options
from aquaserve.errors import UserError
from aquaserve.paging import PAGE

DEFAULT_CONTEXT = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = options.number(int, 2, 2**31)
    options.add_model(parser)
    options.add_coding(parser, bundle=True)
    parser.add_argument("--text", type=Path, metavar="FILE", required=True)
    parser.add_argument("--context", type=count, metavar="N", help=f"tokens in a piece (default: {DEFAULT_CONTEXT})")
    parser.add_argument(
        "--tokens", type=count, default=16384, metavar="N", help="how much of the text to score (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON rather than a table")


def run(args: argparse.Namespace) -> int:
    from aquaserve.calibration.loss import score
    from aquaserve.calibration.text import file_rows
    from aquaserve.engine.model import load_model, open_bundle
    from aquaserve.models.families import read_spec

    model = options.model_config(args)
    longest = read_spec(model.path).max_length
    context = args.context or min(DEFAULT_CONTEXT, longest)
    if context > longest:
        raise UserError(f"--context is {context}, but this model takes at most {longest} tokens.")
    rows = [row for row in file_rows(args.text, model.path, context, args.tokens) if len(row) > 1]
    if (length := max(map(len, rows), default=1)) <= PAGE + 1:
        raise UserError(
            f"The longest piece of {args.text} has {length} tokens. The first {PAGE} are never compressed, so there "
            "is nothing to compare. Use a longer text, --context or --tokens."
        )
    bundle = open_bundle(bundles.find_bundle(args, model), model)
    scores = score(load_model(model), {"aqua": bundle}, rows)

    if args.json:
        print(
            json.dumps(
                {form: {"bits": s.bits, "perplexity": s.perplexity, **asdict(s.loss)} for form, s in scores.items()}
            )
        )
        return 0
    print(f"{scores['exact'].loss.tokens:,} tokens at context {length:,}")
    print(f"{'form':<8}{'bits a value':>14}{'perplexity':>12}{'rise':>10}{'KL':>10}")
    for form, s in scores.items():
        print(f"{form:<8}{s.bits:>14.2f}{s.perplexity:>12.3f}{s.loss.perplexity_rise:>+10.2%}{s.loss.kl:>10.4f}")
    return 0
