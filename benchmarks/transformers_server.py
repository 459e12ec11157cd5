"""transformers' `generate` behind /v1/completions, as a peer for compare.py.

    python benchmarks/transformers_server.py [MODEL] [--dtype float32] [--port 8090]

`transformers serve` takes neither token ids nor ignore_eos. This takes nothing else: it streams greedy tokens up to
max_tokens. Requests of one shape that arrive together run as a batch, and no prefix is cached.
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from aiohttp import web
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

GATHER_SECONDS = 0.01  # a batch starts once nothing has arrived for this long


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    tokens: asyncio.Queue[int | Exception] = field(default_factory=asyncio.Queue)


class Streamer(BaseStreamer):
    def __init__(self, deliver: Callable[[list[int]], object]) -> None:
        self.deliver = deliver

    def put(self, value: torch.Tensor) -> None:
        if value.dim() == 1:  # the first call brings the prompts
            self.deliver(value.tolist())

    def end(self) -> None:
        pass


class Peer:
    def __init__(self, name: str, dtype: str) -> None:
        self.name, self.tokenizer = name, AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        self.model.generation_config.eos_token_id = None
        self.waiting: list[Job] = []
        self.turn = asyncio.Lock()

    async def run_batch(self) -> None:
        """Each request calls this once, so none is left waiting."""
        async with self.turn:
            seen = 0
            while seen < (seen := len(self.waiting)):
                await asyncio.sleep(GATHER_SECONDS)
            if not self.waiting:
                return
            first, loop = self.waiting[0], asyncio.get_running_loop()
            batch = [j for j in self.waiting if (len(j.prompt), j.max_tokens) == (len(first.prompt), first.max_tokens)]
            self.waiting = [job for job in self.waiting if job not in batch]

            def deliver(tokens: list[Any]) -> None:
                for job, token in zip(batch, tokens, strict=True):
                    job.tokens.put_nowait(token)

            ids = torch.tensor([job.prompt for job in batch])
            settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": first.max_tokens}
            streamer = Streamer(lambda tokens: loop.call_soon_threadsafe(deliver, tokens))
            try:
                await asyncio.to_thread(self.model.generate, ids, streamer=streamer, **settings)
            except Exception as error:
                deliver([error] * len(batch))

    async def events(self, job: Job) -> AsyncIterator[dict[str, Any]]:
        for count in range(1, job.max_tokens + 1):
            if isinstance(token := await job.tokens.get(), Exception):
                yield {"error": {"message": str(token)}}
                return
            finish = "length" if count == job.max_tokens else None
            yield {"choices": [{"index": 0, "text": self.tokenizer.decode(token), "finish_reason": finish}]}
        yield {"choices": [], "usage": {"prompt_tokens": len(job.prompt), "completion_tokens": job.max_tokens}}

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        if not (isinstance(body.get("prompt"), list) and body.get("max_tokens") and body.get("stream")):
            raise web.HTTPBadRequest(text="This peer takes only token ids, with max_tokens and stream.")
        self.waiting.append(job := Job(body["prompt"], body["max_tokens"]))
        running = asyncio.create_task(self.run_batch())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for event in self.events(job):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        await running
        return response

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": self.name}]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--port", type=int, default=8090)
    args = parser.parse_args()
    peer, app = Peer(args.model, args.dtype), web.Application()
    app.add_routes([web.post("/v1/completions", peer.complete), web.get("/v1/models", peer.models)])
    web.run_app(app, host="127.0.0.1", port=args.port)


if __name__ == "__main__":
    main()
