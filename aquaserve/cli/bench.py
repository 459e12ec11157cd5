"""Load-test any OpenAI-compatible server: time to first token, time between tokens, throughput and goodput."""

import argparse
import logging
import math
import os
import random
import resource
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from aquaserve.bench.workloads import SHAPES, Users, WorkloadShape, repeated, synthetic_conversations
from aquaserve.config.values import number, share
from aquaserve.system.errors import UserError
from aquaserve.system.version import __version__

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 30
BUSY = 0.8  # of a core; past this the load tester's own delays show in its figures
_LENGTHS = ("input_tokens", "output_tokens", "prefix_tokens", "turns")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, seconds = number(int, 1, 10**7), number(float, 0.001, 10**6)
    add = parser.add_argument_group("the server").add_argument
    add("--url", default="http://127.0.0.1:8000", help="its address, or a client's base URL (default: %(default)s)")
    add("--model", metavar="NAME", help="(default: the one that it serves)")
    add("--api-key", metavar="KEY", help="(default: $OPENAI_API_KEY)")
    add("--endpoint", choices=("chat", "completions"), default="chat", help="(default: %(default)s)")

    group = parser.add_argument_group("the workload")
    add = group.add_mutually_exclusive_group().add_argument
    add("--workload", choices=SHAPES, help="(default: chat)")
    add("--prompts", type=Path, metavar="FILE", help="your own: a prompt on each line, JSON Lines or a JSON array")
    add = group.add_argument
    add("--input-tokens", type=count, metavar="N", help="new in each turn (default, here and below: the workload's)")
    add("--output-tokens", type=count, metavar="N", help="in each reply")
    add("--prefix-tokens", type=number(int, 0, 10**7), metavar="N", help="of a system prompt that all share")
    add("--turns", type=number(int, 1, 1000), metavar="N", help="in a conversation")
    add("--spread", type=share, metavar="SHARE", help="lengths vary by up to this, such as 50%% (default: 0)")
    add("--tokenizer", metavar="NAME", help="a hub name or folder, to cut prompts exactly (default: estimate)")
    add("--seed", type=int, metavar="N", help="repeats prompts and arrivals (default: new ones, which no cache holds)")

    group = parser.add_argument_group("the load, with a stage for each value")
    add = group.add_mutually_exclusive_group().add_argument
    users, rate = number(int, 1, 2**16), number(float, 0.001, 10**5)
    add("--concurrency", type=users, nargs="+", metavar="N", help="users who each wait for a reply (default: 1 8)")
    add("--rate", type=rate, nargs="+", metavar="R", help="Poisson arrivals, in requests a second")
    add("--sweep", action="store_true", help="find the highest throughput, then try rates below it")
    add = group.add_argument
    add("--requests", type=count, metavar="N", help="to send in a stage")
    add("--duration", type=seconds, metavar="S", help=f"of sending (default: {DEFAULT_SECONDS}, unless --requests)")
    add("--timeout", type=seconds, default=600, metavar="S", help="for a whole request (default: %(default)s)")

    add = parser.add_argument_group("the report").add_argument
    add("--target-first-token", type=seconds, default=2, metavar="S", help="for goodput (default: %(default)s)")
    add("--target-per-token", type=seconds, default=0.1, metavar="S", help="for goodput (default: %(default)s)")
    add("--output", type=Path, metavar="NAME", help="writes NAME.json and NAME.html (default: bench-DATE-TIME)")


def _shape(args: argparse.Namespace) -> WorkloadShape:
    for flag in ("input_tokens", "prefix_tokens", "turns", "spread", "tokenizer"):
        if args.prompts and getattr(args, flag) is not None:
            raise UserError(f"--{flag.replace('_', '-')} has no effect with --prompts.")
    given = {name: value for name in _LENGTHS if (value := getattr(args, name)) is not None}
    return replace(SHAPES[args.workload or "chat"], **given)


def _workload(args: argparse.Namespace, shape: WorkloadShape) -> dict[str, Any]:
    if args.prompts:
        return {"prompts": args.prompts.name, "output_tokens": shape.output_tokens}
    lengths = {name: getattr(shape, name) for name in _LENGTHS}
    return {"name": args.workload or "chat", **lengths, "spread": args.spread or 0}


def _warn(stage: dict[str, Any]) -> None:
    kind = "concurrency" if stage["concurrency"] else "rate"
    if not math.isclose(stage["applied"][kind] or 0, stage[kind], rel_tol=0.2 * (kind == "rate")):
        log.warning("The %s was to be %g, but %d requests made it %s.", kind, stage[kind], stage["sent"], stage["name"])
    for message, count in list(stage["errors"].items())[:3]:
        log.warning("%d failed: %s", count, message)
    if stage["client_cpu"] > BUSY:
        log.warning("The load tester used %.0f%% of a core, so it may be what limits this.", 100 * stage["client_cpu"])


async def _measure(args: argparse.Namespace) -> int:
    from aquaserve.bench import report
    from aquaserve.bench.client import connect
    from aquaserve.bench.load import Driver, Load
    from aquaserve.bench.probe import load_token_counter, probe
    from aquaserve.bench.prompt_file import read_prompts
    from aquaserve.bench.prose import TextGenerator
    from aquaserve.bench.summary import Target, summarize

    shape, chat, started = _shape(args), args.endpoint == "chat", datetime.now().astimezone()
    own = read_prompts(args.prompts, shape.output_tokens, chat) if args.prompts else None
    exact = load_token_counter(args.tokenizer) if args.tokenizer else None
    target = Target(args.target_first_token, args.target_per_token)
    seed = random.randrange(2**32) if args.seed is None else args.seed
    output = args.output or Path()
    output = output / f"bench-{started:%Y%m%d-%H%M%S}" if output.is_dir() else output
    if args.prompts and args.prompts.resolve() in (path.resolve() for path in report.paths(output)):
        raise UserError(f"The report would overwrite {args.prompts}. Choose another --output.")

    async with connect(args.url, args.model, args.api_key or os.environ.get("OPENAI_API_KEY"), args.timeout) as client:
        rng = random.Random(seed)
        estimate = await probe(client, chat, rng)
        talk = (
            repeated(own, rng)
            if own
            else synthetic_conversations(shape, args.spread or 0, TextGenerator(exact or estimate, rng), rng)
        )
        seconds = args.duration or (math.inf if args.requests else DEFAULT_SECONDS)
        driver = Driver(client, Users(talk), chat, args.requests or math.inf, seconds, random.Random(seed))
        loads = [Load(rate=rate) for rate in args.rate] if args.rate else list(map(Load, args.concurrency or (1, 8)))

        stages: list[dict[str, Any]] = []
        results = {
            "version": 1,
            "aquaserve": __version__,
            "started": started.isoformat(timespec="seconds"),
            "url": client.root,
            "model": client.model,
            "seed": seed,
            "workload": _workload(args, shape) | {"endpoint": args.endpoint, "ignore_eos": bool(client.fields)},
            "target": asdict(target),
            "stages": stages,
        }
        report.save(results, output)  # a path that can't be written fails now, not after the first stage
        print(report.table_line(None), flush=True)
        async for stage in driver.sweep() if args.sweep else driver.each(loads):
            stages.append(summarize(stage, target))
            print(report.table_line(stages[-1]), flush=True)
            _warn(stages[-1])
            report.save(results, output)
    print("Wrote {} and {}".format(*report.paths(output)))
    return int(any(stage["failed"] == stage["sent"] for stage in stages))


def run(args: argparse.Namespace) -> int:
    import uvloop

    with suppress(ValueError, OSError):  # each open request is a file, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return uvloop.run(_measure(args))
