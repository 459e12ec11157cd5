"""The real HTTP server on a loopback port, in a thread of the test's process, with the engine in its own process."""

import asyncio
import threading
import time
from concurrent.futures import Future

import httpx
import openai
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from aquaserve.config.option import options_of
from aquaserve.config.settings import ChatConfig, Config, ModelConfig, ServerConfig
from aquaserve.engine.client import EngineClient
from aquaserve.server.lifetime import HttpServer

NAME = "acme/tiny"


def eventually(condition, seconds=30, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def config_for(folder, aliases=(), **settings):
    chat = {name: settings.pop(name) for name in options_of(ChatConfig) if name in settings}
    server = ServerConfig(served_model_name=(NAME, *aliases), port=0, **settings)
    return Config(ModelConfig("/models/tiny", folder=folder), chat=ChatConfig(**chat), server=server)


class LiveServer:
    def __init__(self, load, folder, config=None, process=None, **settings):
        self.status = Future()
        started = Future()
        config = config or config_for(folder, **settings)

        async def run():
            self._loop = asyncio.get_running_loop()
            self._server = HttpServer(self.engine, config)
            started.set_result(await self._server.start())
            return await self._server.wait()

        def main():
            try:
                with EngineClient(load, config.engine.stall_seconds, process) as self.engine:
                    status = uvloop.run(run())
                self.status.set_result(status)
            except Exception as error:
                (self.status if started.done() else started).set_exception(error)

        threading.Thread(target=main, daemon=True).start()
        self.url = started.result(180)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        key = config.server.api_key[0] if config.server.api_key else "unused"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        if not self.status.done():
            self.drain()
            self.drain()
        self.status.result(30)

    @property
    def routes(self):
        """Each method and path in the app's own table."""
        app = self._server._uvicorn.config.app
        return {(method, route.path_format) for route in app.routes for method in route.methods}

    def drain(self):
        self._loop.call_soon_threadsafe(self._server.drain)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=NAME, prompt=prompt, **fields)

    def chat(self, messages, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model=NAME, messages=messages, **fields)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = (one.value for one in self.samples() if one.name == name and labels.items() <= one.labels.items())
        return value

    def is_idle(self):
        return self.metric("vllm:num_requests_running") == self.metric("vllm:num_requests_waiting") == 0
