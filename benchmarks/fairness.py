"""What one client's heavy request costs another's light one.

    python benchmarks/fairness.py --url URL

A 30-token request's first token is timed alone and beside each kind of load, and so are the gaps of its stream.
"""

import argparse
import asyncio
import random
from dataclasses import replace
from itertools import pairwise
from statistics import median

import uvloop
from token_calls import exactly, random_ids

from aquaserve.bench.client import Call, Client, connect

SCHEMA = {"type": "object", "properties": {f"property_{n}": {"type": "integer"} for n in range(2000)}}
SCHEMA |= {"additionalProperties": False}
# The fields of each load's requests, their prompts' tokens, their outputs', and how many are open at once.
LOADS = {
    "nothing": ({}, 0, 0, 0),
    "prompts of 4,000 tokens": ({}, 4000, 1, 4),
    "1,024 choices": ({"n": 128}, 8, 1000, 1),
    "128 choices on 2,000 optional properties": ({"n": 128, "structured_outputs": {"json": SCHEMA}}, 8, 200, 1),
}
rng = random.Random()


async def keep_sending(client: Client, tokens: int, outputs: int, prompts: int) -> str:
    """Sends until a request fails, and returns the error."""
    while True:
        prompt = [random_ids(tokens, rng) for _ in range(prompts)]
        if (reply := await client.send(Call(prompt, outputs))).error:
            return reply.error


async def measure(args: argparse.Namespace) -> None:
    async with connect(args.url) as client:
        await exactly(client, Call(random_ids(30, rng), 4))
        for name, (fields, tokens, outputs, together) in LOADS.items():
            other, prompts = replace(client, fields=client.fields | fields), 8 if "1,024" in name else 1
            load = [asyncio.create_task(keep_sending(other, tokens, outputs, prompts)) for _ in range(together)]
            await asyncio.sleep(args.lead if load else 0)
            replies = [await exactly(client, Call(random_ids(30, rng), 6), cold=True) for _ in range(args.rounds)]
            errors = [task.result() for task in load if not task.cancel()]
            if errors:
                print(f"Beside {name}: not measured, since the load failed: {errors[0]}")
                continue
            firsts = [reply.first_token for reply in replies]
            gaps = [after - before for reply in replies for before, after in pairwise(reply.times)]
            print(
                f"Beside {name}: first token {median(firsts):.3f} s, at most {max(firsts):.3f}. "
                f"Gap {median(gaps):.3f} s, at most {max(gaps):.3f}.",
                flush=True,
            )
            await asyncio.sleep(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--lead", type=float, default=3, help="seconds that each load runs first")
    uvloop.run(measure(parser.parse_args()))
