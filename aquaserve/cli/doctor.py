"""Check this machine's kernels, and say how much of a model's cache would fit."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a name on the Hugging Face hub, or a folder")


def run(args: argparse.Namespace) -> int:
    from aquaserve.kernels.choose import choose_backend

    print(f"Kernels: {choose_backend().description}")
    return 0
