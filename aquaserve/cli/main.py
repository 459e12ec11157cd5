"""The `aquaserve` command. Its parts import torch only when they run, so that `--help` answers at once."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence

from aquaserve.cli import bench, calibrate, convert, doctor, evaluate, run_batch, serve
from aquaserve.cli.parser import CommandParser
from aquaserve.system import logs
from aquaserve.system.errors import UserError
from aquaserve.system.version import __version__

COMMANDS = {
    "serve": serve,
    "run-batch": run_batch,
    "calibrate": calibrate,
    "eval": evaluate,
    "convert": convert,
    "bench": bench,
    "doctor": doctor,
}


def make_parser() -> argparse.ArgumentParser:
    description = "An OpenAI-compatible LLM server that keeps its KV cache at 2 bits a value."
    parser = argparse.ArgumentParser("aquaserve", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"aquaserve {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=CommandParser)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    log_format = getattr(args, "log_format", "text")
    logs.configure(log_format, getattr(args, "log_level", "INFO"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a container's first process ignores it otherwise
    try:
        return COMMANDS[args.command].run(args)
    except UserError as error:
        logs.flush()
        if log_format == "json":
            logging.getLogger("aquaserve").error("%s", error)
        else:
            print(f"aquaserve: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
