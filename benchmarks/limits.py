"""Sends a server input past each limit, and exits with 1 unless it is refused quickly, cheaply and alone.

    python benchmarks/limits.py [MODEL] [flags of serve]

A stream runs and /health is polled all the while. Memory is the rise in the HTTP process's peak, so it needs Linux.
"""

import asyncio
import json
import re
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
from served import Server, Verdicts, served

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
MOST_SECONDS, MOST_MIB, MOST_PAUSE = 5, 512, 1
FULL = (8 << 20) - 4096  # bytes, which leave room for the rest of a body


def nested(value: Any, depth: int) -> Any:
    return {"a": nested(value, depth - 1)} if depth else value


def cases(context: int) -> Iterator[tuple[str, str, Any, int]]:
    """A name, a route, the fields, and how many copies are sent at once."""
    bulk, said = [1] * (FULL // 2), {"role": "user", "content": "a"}

    def tool(parameters: Any) -> Any:
        return {"function": {"name": "f", "parameters": parameters}}

    def called(arguments: str) -> Any:
        return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}

    yield "body", COMPLETE, {"prompt": "a" * (9 << 20)}, 1
    yield "context, as text", COMPLETE, {"prompt": "a" * FULL}, 1
    yield "context, as a token a byte", COMPLETE, {"prompt": "1𐍈" * min(20 * context, FULL // 5)}, 8
    yield "context, in many prompts", COMPLETE, {"prompt": ["1" * (context + 1)] * min(1024, FULL // (context + 9))}, 1
    yield "context, as ids", COMPLETE, {"prompt": bulk}, 1
    yield "context, as tags", CHAT, {"messages": [said | {"content": "<" * FULL}]}, 1
    yield "large bodies at once", COMPLETE, {"prompt": "a" * FULL}, 80
    yield "arrays", COMPLETE, {"prompt": "", "unknown": [[[]]] * (FULL // 5)}, 1
    yield "keys", COMPLETE, {"prompt": ""} | dict.fromkeys(map(str, range(FULL // 11)), 1), 1
    yield "n", COMPLETE, {"n": 129}, 1
    yield "prompts", COMPLETE, {"prompt": ["a"] * 200_000}, 1
    yield "echo", COMPLETE, {"prompt": [[1] * (context // 2)] * 8, "n": 128, "echo": True, "logprobs": 20}, 1
    yield "messages", CHAT, {"messages": [said] * 50_000}, 1
    yield "bad calls", CHAT, {"messages": [said | {"tool_calls": [1] * 480}] * 8192}, 1
    yield "arguments", CHAT, {"messages": [called(str([[[]]] * 1000))] * (FULL // 6200)}, 1
    yield "tools", CHAT, {"tools": [tool({})] * 30_000}, 1
    yield "a tool's values", CHAT, {"tools": [tool(nested(bulk, 60))]}, 1
    yield "variables", CHAT, {"chat_template_kwargs": {"a": bulk}}, 1
    yield "schema depth", CHAT, {"guided_json": nested(1, 65)}, 1
    yield "a schema's values", CHAT, {"guided_json": {"enum": bulk}}, 1
    yield "a schema's CPU time", CHAT, {"guided_regex": "(a{1000}){1000}(" * 400 + ")" * 400}, 1
    yield "regex", CHAT, {"guided_regex": "a" * FULL}, 1
    yield "choice", CHAT, {"guided_choice": ["a" * 1000] * 8192}, 1
    for name in ("stop", "stop_token_ids"):
        yield name, COMPLETE, {name: bulk}, 1
    yield "logit_bias", COMPLETE, {"logit_bias": dict.fromkeys(map(str, range(200_000)), 1)}, 1
    yield "cache_salt", COMPLETE, {"cache_salt": "a" * FULL}, 1
    yield "/tokenize", "/tokenize", {"prompt": "1" * FULL}, 1
    yield "/detokenize", "/detokenize", {"tokens": bulk}, 1


def memory_mib(server: Server, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{server.http.pid}/status").read_text())[0]) / 1024


async def check(server: Server, session: aiohttp.ClientSession) -> bool:
    verdicts = Verdicts()
    beats: dict[str, list[float]] = {"/health": [], "the stream": []}
    async with session.get("/v1/models") as reply:
        context = (await reply.json())["data"][0]["max_model_len"]

    async def poll() -> None:
        while True:
            async with session.get("/health", raise_for_status=True):
                beats["/health"].append(time.monotonic())
            await asyncio.sleep(0.02)

    async def stream() -> None:
        body = {"prompt": "a", "max_tokens": min(context - 2, 1000), "ignore_eos": True, "stream": True}
        while True:
            async with session.post(COMPLETE, json=body, raise_for_status=True) as reply:
                async for _ in reply.content.iter_any():
                    beats["the stream"].append(time.monotonic())

    async def send(path: str, body: bytes) -> int:
        async def parts() -> Any:
            for start in range(0, len(body), 1 << 16):
                yield body[start : start + (1 << 16)]
                await asyncio.sleep(0)

        async with session.post(path, data=parts()) as reply:
            return reply.status

    bystanders = [asyncio.create_task(poll()), asyncio.create_task(stream())]
    await asyncio.sleep(2)
    resting = memory_mib(server, "VmRSS")
    for name, path, fields, copies in cases(context):
        least = {"messages": [{"role": "user", "content": "a"}]} if path == CHAT else {"prompt": "a"}
        body = json.dumps(least | fields, separators=(",", ":"), ensure_ascii=False).encode()
        Path(f"/proc/{server.http.pid}/clear_refs").write_text("5")  # resets the peak
        start = time.monotonic()
        statuses = set(await asyncio.gather(*(send(path, body) for _ in range(copies))))
        end, rise = time.monotonic(), memory_mib(server, "VmHWM") - resting
        moments = ([start, *(beat for beat in found if beat > start), end] for found in beats.values())
        pause = max(later - earlier for found in moments for earlier, later in pairwise(found))
        met = statuses <= {400, 413, 429} and end - start < MOST_SECONDS and rise < MOST_MIB and pause < MOST_PAUSE
        figures = f"{end - start:5.2f} s, {rise:4.0f} MiB, others paused {pause:.2f} s"
        verdicts.check(met, f"{name:28} {figures}, status {', '.join(map(str, sorted(statuses)))}")
    verdicts.check(not any(task.done() for task in bystanders), "/health and the stream never failed")
    for task in bystanders:
        task.cancel()
    return verdicts.missed


async def main() -> bool:
    default = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--kv-cache", "exact", "--kv-cache-memory-bytes", "256M"]
    with served(*sys.argv[1:] or default) as server:
        async with aiohttp.ClientSession(server.url) as session:
            return await check(server, session)


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))
