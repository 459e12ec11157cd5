"""Soaks a server that has a small cache with good, bad and rude clients, and exits with 1 if it was harmed.

    python benchmarks/soak.py [MODEL --kv-cache-memory-bytes SIZE] [other flags of serve]

With no MODEL it serves a tiny random one. Give a real one a cache that holds a few thousand tokens, so that requests
are preempted and pages evicted. It needs the `dev` extra.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import jsonschema
from served import Server, Verdicts, served

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
CLIENTS, ROUNDS = 24, 8
GROWTH_MIB = 8  # allowed in either process, over the second half of the rounds
STALL_SECONDS = 2
# Few, or the tokenizer's own bounded cache of words would still be filling at the end, and look like a leak.
WORDS = [start + end for start in ("b", "cl", "f", "gr", "m", "st") for end in ("ace", "é", "ill", "ow", "ump")]
BAD = (
    {"temperature": -1},
    {"n": 129},
    {"max_tokens": 10**9},
    {"prompt": ""},
    {"prompt": [2**40]},
    {"prompt": "🙂" * 20_000},
    {"logit_bias": {"-1": 1}},
    {"guided_regex": "a("},
    {"guided_json": {"type": "word"}},
)

Body = dict[str, Any]


class Miss(Exception):
    pass


def expect(met: object, otherwise: str) -> None:
    if not met:
        raise Miss(otherwise)


def text(rng: random.Random) -> str:
    """Half of them start as others do, so that prefixes are shared, evicted and rebuilt."""
    start = random.Random(rng.randrange(12) if rng.random() < 0.5 else rng.random())
    return " ".join(start.choices(WORDS, k=start.randrange(80)) + rng.choices(WORDS, k=rng.randrange(1, 20)))


def chat(rng: random.Random) -> Body:
    return {"messages": [{"role": "user", "content": text(rng)}], "stream": rng.random() < 0.5}


def schema(rng: random.Random) -> Body:
    """There are far more of these than the server keeps compiled."""
    properties = {"a": {"type": "integer", "minimum": 0, "maximum": rng.randrange(10**6)}, "b": {"type": "boolean"}}
    return {"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": False}


class Clients:
    """Each public method is one kind of request, and raises Miss if it is answered wrongly."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def plain(self, rng: random.Random) -> None:
        tokens, n = rng.choice((1, 8, 30, 160)), rng.choice((1, 1, 1, 3))
        body = {"prompt": text(rng), "max_tokens": tokens, "n": n, "ignore_eos": True, "stream": rng.random() < 0.5}
        _, usage = await self._ask(COMPLETE, body)
        expect(usage["completion_tokens"] == n * tokens, "tokens are missing")

    async def huge(self, rng: random.Random) -> None:
        """Its choices outgrow the cache, so some are preempted."""
        body = {"prompt": rng.choice(WORDS), "max_tokens": 400, "n": 12, "ignore_eos": True}
        _, usage = await self._ask(COMPLETE, body)
        expect(usage["completion_tokens"] == 12 * 400, "tokens are missing")

    async def sampled(self, rng: random.Random) -> None:
        fields = {"top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "logprobs": True, "top_logprobs": 3}
        await self._ask(CHAT, chat(rng) | fields | {"n": 2, "seed": rng.randrange(99), "stop": "e", "max_tokens": 24})

    async def scored(self, rng: random.Random) -> None:
        parts, usage = await self._ask(COMPLETE, {"prompt": text(rng), "echo": True, "logprobs": 1, "max_tokens": 0})
        expect(len(parts[0]["logprobs"]["token_logprobs"]) == usage["prompt_tokens"], "scores are missing")

    async def structured(self, rng: random.Random) -> None:
        shape = schema(rng)
        format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": shape}}
        parts, _ = await self._ask(CHAT, chat(rng) | {"response_format": format, "max_tokens": 300})
        jsonschema.validate(json.loads("".join(_message(part)["content"] for part in parts)), shape)

    async def tool(self, rng: random.Random) -> None:
        tool = {"type": "function", "function": {"name": "f", "parameters": (shape := schema(rng))}}
        parts, _ = await self._ask(CHAT, chat(rng) | {"tools": [tool], "tool_choice": tool, "max_tokens": 400})
        calls = [call for part in parts for call in _message(part).get("tool_calls", ())]
        jsonschema.validate(json.loads("".join(call["function"]["arguments"] for call in calls)), shape)

    async def bad(self, rng: random.Random) -> None:
        body = json.dumps({"prompt": text(rng), "stream": True} | rng.choice(BAD))
        async with self._session.post(self._url + COMPLETE, data=body[: rng.choice((None, None, 20))]) as reply:
            expect(reply.status == 400 and (await reply.json())["error"]["message"], f"status {reply.status}")

    async def leaving(self, rng: random.Random) -> None:
        """It hangs up inside its upload, in the queue, or in the middle of its answer."""
        body = {"prompt": text(rng), "max_tokens": 1000, "n": 2, "ignore_eos": True, "stream": rng.random() < 0.7}
        body |= rng.choice(({}, {"guided_regex": "[a-z]{5000}"}))
        with await self._send(body, cut=rng.random() < 0.2) as connection:
            if body["stream"] and rng.random() < 0.5:
                await asyncio.wait([first := asyncio.create_task(_receive(connection))], timeout=STALL_SECONDS)
                first.cancel()
                await asyncio.wait([first])
            await asyncio.sleep(rng.random() / 10)

    async def stalling(self, rng: random.Random) -> None:
        """It reads nothing for a while once its stream has begun, and then hangs up or reads on."""
        body = {"prompt": text(rng), "max_tokens": 200, "n": 2, "ignore_eos": True, "logprobs": 20, "stream": True}
        with await self._send(body) as connection:
            received = await _receive(connection)
            await asyncio.sleep(STALL_SECONDS)
            if rng.random() < 0.5:
                while part := await _receive(connection):
                    received += part
                expect(received.count(b"data: {") == 400 and b'"error":' not in received, "its stream is not whole")

    async def _ask(self, path: str, body: Body) -> tuple[list[Body], Body]:
        """Every part of every choice, and the usage."""
        async with self._session.post(self._url + path, json=body | {"stream_options": {"include_usage": True}}) as got:
            answer = await got.text()
        expect(got.status == 200, f"status {got.status}: {answer[:200]}")
        if body.get("stream"):
            *events, done = re.findall("data: (.*)\n\n", answer)
            expect(done == "[DONE]", "the stream was cut")
        chunks = [json.loads(event) for event in (events if body.get("stream") else [answer])]
        expect("error" not in chunks[-1], str(chunks[-1]))
        parts = [part for chunk in chunks for part in chunk["choices"]]
        finished = sorted(part["index"] for part in parts if part["finish_reason"])
        expect(finished == list(range(body.get("n", 1))), "a choice did not finish just once")
        return parts, chunks[-1]["usage"]

    async def _send(self, body: Body, cut: bool = False) -> socket.socket:
        """On a bare socket with a small window, since a library would read ahead."""
        data, loop, connection = json.dumps(body), asyncio.get_running_loop(), socket.socket()
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await loop.sock_connect(connection, ("127.0.0.1", int(self._url.rpartition(":")[2])))
        head = f"POST {COMPLETE} HTTP/1.1\r\nHost: soak\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
        await loop.sock_sendall(connection, (head + data[: -5 if cut else None]).encode())
        return connection


KINDS = {"plain": 25, "sampled": 15, "scored": 8, "structured": 12, "tool": 5, "bad": 20, "leaving": 12, "stalling": 3}
KINDS |= {"huge": 0.3}


def _message(part: Body) -> Body:
    return part.get("delta") or part["message"]


async def _receive(connection: socket.socket) -> bytes:
    return await asyncio.get_running_loop().sock_recv(connection, 1 << 16)


async def one_round(url: str, seeds: range, sent: Counter[str], misses: list[str]) -> None:
    waiting = iter(seeds)

    async def client(clients: Clients) -> None:
        for seed in waiting:
            rng = random.Random(seed)
            (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
            sent[kind] += 1
            try:
                await asyncio.wait_for(getattr(clients, kind)(rng), 600)
            except Exception as error:
                misses.append(f"request {seed}, {kind}: {error!r:.300}")

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        await asyncio.gather(*(client(Clients(session, url)) for _ in range(CLIENTS)))


def in_use(server: Server) -> float:
    """Requests and cache that are still held, once the engine has had a moment to see the last clients leave."""
    names = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
    deadline = time.monotonic() + 5
    while (held := sum(map(server.metric, names))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return held


def soak(server: Server, requests: int) -> bool:
    sent: Counter[str] = Counter()
    misses: list[str] = []
    held, start = [], time.monotonic()
    processes = {"HTTP": server.http, "engine": server.engine}
    sizes: dict[str, list[float]] = {name: [] for name in processes}
    print(*re.findall("(?:KV cache|Context): .*", server.log.read_text()), sep="\n", flush=True)
    for number in range(ROUNDS):
        asyncio.run(one_round(server.url, range(number, requests, ROUNDS), sent, misses))
        held.append(in_use(server))
        for name, process in processes.items():
            sizes[name].append(process.memory_info().rss / 2**20)
    print(f"{sent.total():,} requests in {time.monotonic() - start:.0f} s:", dict(sent.most_common()))

    verdicts = Verdicts()
    verdicts.check(not misses, "\n".join([f"{len(misses)} were answered wrongly", *misses[:10]]))
    verdicts.check(not any(held), f"requests and cache in use after each round: {held}")
    for name, found in sizes.items():
        growth = found[-1] - found[ROUNDS // 2 - 1]
        verdicts.check(growth < GROWTH_MIB, f"{name} process, MiB after each: {' '.join(f'{n:.1f}' for n in found)}")
    for name in ("vllm:num_preemptions_total", "vllm:prefix_cache_hits_total"):  # or the soak was too gentle
        verdicts.check((count := server.metric(name)) > 0, f"{name}: {count:,.0f}")
    print(f"       aquaserve:kv_rebuilds_total: {server.metric('aquaserve:kv_rebuilds_total'):,.0f}")
    faults = re.findall(r"Traceback|status=5\d\d", server.log.read_text())
    verdicts.check(not faults, f"{len(faults)} tracebacks and server errors in the log")
    return verdicts.missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    args, serve = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if not serve or serve[0].startswith("-"):
            import tiny_model

            serve = [*tiny_model.write(Path(folder)), "--kv-cache-memory-bytes", "6M", *serve]
        with served(*serve) as server:
            raise SystemExit(soak(server, args.requests))


if __name__ == "__main__":
    main()
