"""Requests of exact lengths, for the benchmarks that go over HTTP."""

import random

from aquaserve.bench.client import Call, Client, Reply
from aquaserve.system.errors import UserError

CHANCE_HITS = 4  # tokens that two random prompts might share


def random_ids(length: int, rng: random.Random) -> list[int]:
    """Clear of control tokens and single bytes, in any vocabulary of a usual size."""
    return [rng.randrange(1000, 20_000) for _ in range(length)]


def check(call: Call, reply: Reply, *, cold: bool = False) -> None:
    """Holds the server to the work that was asked of it. A cold prompt is one that no cache may have."""
    if reply.error:
        raise UserError(reply.error)
    if (reply.prompt_tokens, reply.output_tokens) != (len(call.prompt), call.max_tokens):
        raise UserError(
            f"Asked for {len(call.prompt)} tokens in and {call.max_tokens} out, "
            f"but usage says {reply.prompt_tokens} and {reply.output_tokens}."
        )
    if cold and reply.cached_tokens > CHANCE_HITS:
        raise UserError(f"{reply.cached_tokens} tokens of a new prompt were cached. Use another --seed.")


async def exactly(client: Client, call: Call, *, cold: bool = False) -> Reply:
    check(call, reply := await client.send(call), cold=cold)
    return reply
