"""Whether the server stays smooth as its load grows.

    python benchmarks/scaling.py streams --url URL   no request fails among 256 open streams
    python benchmarks/scaling.py gap --url URL       how long an arriving long prompt stalls the running streams
    python benchmarks/scaling.py cost [MODEL]        a token's cost with 10× the cached and waiting requests

`cost` runs two engines in this process and alternates their steps, which two servers could not do. The machine's drift
would otherwise hide a difference of a few percent.
"""

import argparse
import asyncio
import random
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import uvloop
from token_calls import check, exactly, random_ids

from aquaserve.bench.client import Call, Client, Reply, connect
from aquaserve.config.paging import PAGE
from aquaserve.system.errors import UserError

rng = random.Random()


async def streams(client: Client, args: argparse.Namespace) -> None:
    calls = [Call(random_ids(8, rng), args.outputs) for _ in range(args.streams)]
    replies = await asyncio.gather(*map(client.send, calls))
    spans = [(reply.times[0], reply.end) for reply in replies if reply.times]
    most = max((sum(start <= moment <= end for start, end in spans) for moment, _ in spans), default=0)
    failed = sum(bool(reply.error) for reply in replies)
    print(f"{len(calls)} requests at once: {failed} failed, and {most} were streaming at the same moment")
    for call, reply in zip(calls, replies, strict=True):
        check(call, reply)


async def gap(client: Client, args: argparse.Namespace) -> None:
    running, long = [Reply() for _ in range(4)], random_ids(args.length, rng)
    tasks = [asyncio.create_task(client.send(Call(random_ids(16, rng), args.length), reply)) for reply in running]

    async def tokens_each(more: int) -> None:
        wanted = [len(reply.times) + more for reply in running]
        while any(len(reply.times) < count for reply, count in zip(running, wanted, strict=True)):
            if ended := [task.result() for task in tasks if task.done()]:
                raise UserError(ended[0].error or "A stream ended before the long prompt did.")
            await asyncio.sleep(0.02)

    await tokens_each(16)
    arrival = await exactly(client, Call(long, 1), cold=True)
    await tokens_each(2)
    for task in tasks:
        task.cancel()
    gaps = [(after, after - before) for reply in running for before, after in pairwise(reply.times)]
    usual = median(seconds for moment, seconds in gaps if moment < arrival.due)
    longest = max(seconds for moment, seconds in gaps if moment >= arrival.due)

    # The prompt's last chunk costs most. With the rest of it cached, that chunk can be timed alone.
    await asyncio.sleep(0.5)
    kept = args.length - args.chunk
    alone = [await exactly(client, Call(long[:kept] + random_ids(args.chunk, rng), 1)) for _ in range(3)]
    if any(reply.cached_tokens != kept for reply in alone):
        raise UserError(f"One chunk can't be timed: the server had {alone[0].cached_tokens} cached, not {kept}.")
    chunk = median(reply.first_token for reply in alone)
    print(f"A prompt of {args.length:,} took {arrival.first_token * 1000:,.0f} ms beside {len(running)} streams")
    print(f"Their usual gap: {usual * 1000:,.0f} ms. One chunk of {args.chunk}, alone: {chunk * 1000:,.0f} ms")
    print(
        f"Their longest gap: {longest * 1000:,.0f} ms, which is {(longest - usual) / chunk:.2f} chunks over the usual"
    )


def cost(args: argparse.Namespace) -> None:
    from workload import bundle_of, timed

    from aquaserve.config.settings import EngineConfig, ModelConfig
    from aquaserve.engine.engine import Engine
    from aquaserve.models.loading.hub import locate
    from aquaserve.models.loading.model import load_model
    from aquaserve.worker.request import Request, SamplingParams

    config = ModelConfig(locate(args.model))
    model, bundle = load_model(config), bundle_of(args, config)
    params = SamplingParams(args.steps + 2, temperature=0, ignore_eos=True)

    def loaded(cached: int, waiting: int) -> Engine:
        # One stream runs, so that no batch hides the bookkeeping.
        engine = Engine(model, EngineConfig(kv_cache_memory_bytes=args.cache_mib << 20, max_num_seqs=1), bundle)
        prompts = [random_ids(PAGE + 1, rng) for _ in range(cached)]
        for prompt in prompts:
            timed(engine, prompt, 1)
        if timed(engine, prompts[0], 1).cached != PAGE:
            raise UserError(f"{cached} prompts don't fit in the cache. Raise --cache-mib.")
        for id in range(1 + waiting):
            engine.add(Request(id, tuple(random_ids(32, rng)), params))
        while not engine.step():
            pass
        assert engine.stats().waiting == waiting
        return engine

    loads = [(args.cached * times, args.waiting * times) for times in (1, 10)]
    engines, seconds = {load: loaded(*load) for load in loads}, {load: [] for load in loads}
    for turn in range(args.steps):
        for load in loads[:: (-1) ** turn]:
            start = time.perf_counter()
            outputs = engines[load].step()
            engines[load].stats()  # a server publishes them as it goes
            seconds[load].append(time.perf_counter() - start)
            assert [output.token is not None for output in outputs] == [True]
    usual, tenfold = (median(seconds[load]) for load in loads)
    for (cached, waiting), found in zip(loads, (usual, tenfold), strict=True):
        print(f"{cached:,} requests cached and {waiting:,} waiting: {found * 1000:.2f} ms a token")
    print(f"At 10× the load a token costs {tenfold / usual:.3f}× as much")


async def over_http(args: argparse.Namespace) -> None:
    async with connect(args.url) as client:
        await {"streams": streams, "gap": gap}[args.check](client, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = parser.add_subparsers(dest="check", required=True)
    defaults = {"formatter_class": argparse.ArgumentDefaultsHelpFormatter}

    add = checks.add_parser("streams", **defaults).add_argument
    add("--url", default="http://127.0.0.1:8000", help="of the server")
    add("--streams", type=int, default=256, help="opened at once")
    add("--outputs", type=int, default=32, help="tokens in each")

    add = checks.add_parser("gap", **defaults).add_argument
    add("--url", default="http://127.0.0.1:8000", help="of the server")
    add("--length", type=int, default=4096, help=f"of the long prompt, a multiple of {PAGE}")
    add("--chunk", type=int, default=512, help="the server's --max-num-batched-tokens")

    add = checks.add_parser("cost", **defaults).add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="calibrated already")
    add("--kv-bundle", type=Path, help="in place of the one that `aquaserve calibrate MODEL` cached")
    add("--cached", type=int, default=16, help="requests in the usual load, of a page each")
    add("--waiting", type=int, default=256, help="requests in the usual load")
    add("--steps", type=int, default=90, help="timed in each engine")
    add("--cache-mib", type=int, default=512, help="for each engine")

    args = parser.parse_args()
    try:
        cost(args) if args.check == "cost" else uvloop.run(over_http(args))
    except UserError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
