"""Compares running servers of one model over HTTP, and writes the table as Markdown and as JSON.

    python benchmarks/compare.py --server aquaserve=http://127.0.0.1:8000 --server llama-server=http://127.0.0.1:8080

The first server is held against the best of the others. All get the same prompts, as token ids, and take turns in an
order that is reversed each round. Every figure is in tokens a second, and is the median of its rounds. A run adds its
rows to what --output holds, so servers can be restarted with other settings, or another model, between runs.
"""

import argparse
import asyncio
import json
import random
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import uvloop
from token_calls import check, exactly, random_ids

from aquaserve.bench.client import Call, Client, Reply, connect
from aquaserve.config.values import number
from aquaserve.system.errors import UserError

Sample = tuple[float, list[Reply]]
Row = dict[str, Any]
SETTLE_SECONDS = 0.25  # a server's threads spin for a moment after its last step


@dataclass(frozen=True)
class Round:
    client: Client
    seed: str  # the same for every server and round
    index: int

    def rng(self) -> random.Random:
        return random.Random(f"{self.seed} {self.index}")


@dataclass(frozen=True)
class Workload:
    title: str
    measure: Callable[[Round], Awaitable[Sample]]


def streams(count: int, inputs: int, outputs: int) -> Callable[[Round], Awaitable[Sample]]:
    """Output tokens over the whole time, prefill included."""

    async def measure(turn: Round) -> Sample:
        rng = turn.rng()
        calls = [Call(random_ids(inputs, rng), outputs) for _ in range(count)]
        replies = await asyncio.gather(*map(turn.client.send, calls))  # all end before any is found at fault
        for call, reply in zip(calls, replies, strict=True):
            check(call, reply, cold=True)
        return count * outputs / (max(r.end for r in replies) - min(r.due for r in replies)), replies

    return measure


async def first_token(turn: Round) -> Sample:
    reply = await exactly(turn.client, Call(random_ids(2048, turn.rng()), 1), cold=True)
    return reply.prompt_tokens / reply.first_token, [reply]


async def long_decode(turn: Round) -> Sample:
    """From the first token to the last. Every round has the same prompt, so a prefix cache spares its prefill."""
    reply = await exactly(turn.client, Call(random_ids(8000, random.Random(turn.seed)), 64))
    if not reply.per_token:
        raise UserError("The reply came in one piece, so its decode can't be timed.")
    return 1 / reply.per_token, [reply]


async def later_turns(turn: Round) -> Sample:
    """Output tokens over the time of one turn of each conversation, taken one after another.

    A turn adds 32 tokens to the last prompt. Replies are left out, since servers would differ in them. The order is
    shuffled, because in strict rotation a cache that is too small would never hit.
    """
    texts = [random_ids(2000 + 32 * (turn.index + 1), random.Random(f"{turn.seed} text {i}")) for i in range(16)]
    if turn.index == 0:
        for text in texts:
            await exactly(turn.client, Call(text[:2000], 1), cold=True)
    turn.rng().shuffle(texts)
    replies = [await exactly(turn.client, Call(text, 32)) for text in texts]
    return sum(r.output_tokens for r in replies) / (replies[-1].end - replies[0].due), replies


WORKLOADS = {
    "one": Workload("one stream, 128 tokens in, 128 out", streams(1, 128, 128)),
    "sixteen": Workload("16 streams, 512 in, 128 out", streams(16, 512, 128)),
    "prefill": Workload("first token of a 2,048-token prompt", first_token),
    "long": Workload("decode at context 8,000", long_decode),
    "turns": Workload("later turns of 16 conversations of 2,000 tokens", later_turns),
}


def record(rate: float, replies: list[Reply]) -> dict[str, float]:
    return {
        "tokens_per_second": rate,
        "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
        "cached_tokens": sum(reply.cached_tokens for reply in replies),
        "output_tokens": sum(reply.output_tokens for reply in replies),
        "first_token": median(reply.first_token for reply in replies),
    }


def judge(row: Row) -> None:
    """A server that failed has no figure. If it is a peer, the ratio is to the best of the rest."""
    servers = row["servers"]
    for server in servers.values():
        rates = [sample["tokens_per_second"] for sample in server["rounds"]]
        server["median"] = median(rates) if rates and not server["error"] else None
    ours, *others = servers
    peers = [label for label in others if servers[label]["median"] and not servers[label]["aside"]]
    row["best_peer"] = best = max(peers, key=lambda label: servers[label]["median"], default=None)
    row["ratio"] = servers[ours]["median"] / servers[best]["median"] if best and servers[ours]["median"] else None


def table(rows: list[Row]) -> str:
    def figure(server: Row) -> str:
        return "failed" if server["error"] else f"{server['median']:,.1f}" if server["median"] else "-"

    lines = [["model", "workload", "rounds", "tokens/s", "best peer", "ratio", "others"]]
    for row in rows:
        (_, ours), *others = row["servers"].items()
        shown = {label: f"{figure(server)} ({label})" for label, server in others}
        best, ratio = shown.pop(row["best_peer"], "-"), f"{row['ratio']:.2f}×" if row["ratio"] else "-"
        title, rounds = WORKLOADS[row["workload"]].title, str(len(ours["rounds"]))
        lines.append([row["model"], title, rounds, figure(ours), best, ratio, ", ".join(shown.values())])
    text = ["| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines]
    return "".join([text[0], "|---" * len(lines[0]) + "|\n", *text[1:]])


def save(rows: list[Row], name: Path) -> None:
    Path(f"{name}.json").write_text(json.dumps(rows, indent=1) + "\n")
    Path(f"{name}.md").write_text(table(rows), encoding="utf-8")


async def compare(args: argparse.Namespace) -> int:
    stored = Path(f"{args.output}.json")
    rows: list[Row] = json.loads(stored.read_text()) if stored.exists() else []
    save(rows, args.output)
    seed, failed = random.randrange(2**32) if args.seed is None else args.seed, False
    async with AsyncExitStack() as stack:
        clients = {}
        for label, url in args.server + args.aside:
            clients[label] = client = await stack.enter_async_context(connect(url, timeout=3600))
            client.fields["temperature"] = 0
            await exactly(client, Call(random_ids(16, random.Random()), 4))  # pages the weights in
        model, asides = clients[args.server[0][0]].model.rpartition("/")[2], dict(args.aside)
        for name in args.workloads:
            servers: Row = {label: {"aside": label in asides, "error": None, "rounds": []} for label in clients}
            rows.append(row := {"model": model, "workload": name, "seed": seed, "servers": servers})
            for index in range(args.rounds):
                for label in [label for label in clients if not servers[label]["error"]][:: (-1) ** index]:
                    await asyncio.sleep(SETTLE_SECONDS)
                    try:
                        sample = record(*await WORKLOADS[name].measure(Round(clients[label], f"{seed} {name}", index)))
                        servers[label]["rounds"].append(sample)
                        news = "{tokens_per_second:,.1f} tokens/s, {cached_tokens:,} cached".format_map(sample)
                    except UserError as error:
                        servers[label]["error"], news, failed = str(error), f"FAILED. {error}", True
                    print(f"{name}, round {index + 1}, {label}: {news}", file=sys.stderr, flush=True)
                    judge(row)
                    save(rows, args.output)
    print(table(rows), end="")
    return int(failed)


def labelled(text: str) -> tuple[str, str]:
    label, _, url = text.rpartition("=")
    if not (label and url):
        raise argparse.ArgumentTypeError(f"{text!r} is not LABEL=URL")
    return label, url


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, server = parser.add_argument, {"type": labelled, "action": "append", "metavar": "LABEL=URL"}
    add("--server", **server, required=True, help="ours first, and then each peer")
    add("--aside", **server, default=[], help="shown but left out of the ratio, as a peer with other weights is")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="(default: all)")
    add("--rounds", type=number(int, 1, 100), default=3, help="(default: %(default)s)")
    add("--seed", type=int, help="(default: a new one, so that no server has the prompts cached)")
    add("--output", type=Path, default=Path("compare"), metavar="NAME", help="adds to NAME.md and NAME.json")
    args = parser.parse_args()
    if len(dict(args.server + args.aside)) < len(args.server + args.aside):
        parser.error("Two servers have the same label.")
    try:
        return uvloop.run(compare(args))
    except UserError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    sys.exit(main())
