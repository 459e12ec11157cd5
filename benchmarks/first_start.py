"""Times a first start, with no calibration cached: its first answer, a stream's pace, and clients through the switch.

    python benchmarks/first_start.py [MODEL] [--command "make -C CLONE serve"]

The pace is held against the same model's with `--kv-cache exact`, which is measured before and after. The model must be
downloaded already. `--command` starts the first server in place of `aquaserve serve`, and gets its port in a variable.
"""

import argparse
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil
from openai import APIConnectionError, DefaultHttpxClient, OpenAI, OpenAIError
from served import Verdicts, samples

QUESTION = [{"role": "user", "content": "Name three fish."}]
STREAM_TOKENS = 200
REST_SECONDS = 15  # between streams, in which calibration has the machine
CLIENTS = 4
NEARLY_DONE = 0.96  # from here the clients never rest


@contextmanager
def started(command: list[str]) -> Iterator[tuple[OpenAI, psutil.Process]]:
    """Starts a server with an empty cache folder, and doesn't wait for it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    http = DefaultHttpxClient(trust_env=False)
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"AQUASERVE_CACHE_DIR": cache, "AQUASERVE_PORT": str(port)}
        with psutil.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
            try:
                yield (
                    OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0, http_client=http),
                    process,
                )
            finally:
                for one in (*process.children(), process):
                    one.terminate()


def first_answer(client: OpenAI, process: psutil.Process, model: str) -> float:
    """Seconds until the README's example gets its first token."""
    start = time.monotonic()
    while process.status() != psutil.STATUS_ZOMBIE:
        with (
            suppress(APIConnectionError),
            client.chat.completions.create(model=model, messages=QUESTION, stream=True) as stream,
        ):
            next(stream)
            return time.monotonic() - start
        time.sleep(0.1)
    raise SystemExit("The server did not start.")


def arrivals(client: OpenAI, model: str) -> list[float]:
    """The time of each token of one stream."""
    stream = client.completions.create(
        model=model, prompt="Once", max_tokens=STREAM_TOKENS, logprobs=0, stream=True, extra_body={"ignore_eos": True}
    )
    return [time.monotonic() for chunk in stream for _ in chunk.choices[0].logprobs.tokens]


def pace(client: OpenAI, model: str) -> float:
    times = arrivals(client, model)
    return (len(times) - 1) / (times[-1] - times[0])


def exact_paces(serve: list[str], model: str) -> list[float]:
    with started([*serve, "--kv-cache", "exact"]) as (client, process):
        first_answer(client, process, model)
        return [pace(client, model) for _ in range(6)][1:]


def status(client: OpenAI) -> tuple[str, str, float]:
    """The calibration's state, stage and progress."""
    found = {sample.name: sample for sample in samples(str(client.base_url).removesuffix("/v1/"))}
    labels = found["aquaserve:calibration_info"].labels
    return labels["state"], labels["stage"], found["aquaserve:calibration_progress"].value


def through_the_switch(client: OpenAI, model: str) -> list[float | None]:
    """Streams until calibration is over. Returns each stream's longest pause, or None for one that failed."""
    pauses: list[float | None] = []
    while status(client)[0] == "running":
        try:
            times = arrivals(client, model)
            pauses.append(max(map(float.__sub__, times[1:], times)) if len(times) == STREAM_TOKENS else None)
        except (OpenAIError, urllib.error.URLError):
            pauses.append(None)
    return pauses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--command", type=shlex.split)
    args, verdicts, paces = parser.parse_args(), Verdicts(), defaultdict(list)
    serve = [str(Path(sys.executable).with_name("aquaserve")), "serve", args.model]

    alone = exact_paces(serve, args.model)
    with started(args.command or serve) as (client, process):
        start, wait = time.monotonic(), first_answer(client, process, args.model)
        verdicts.check(wait <= 20, f"The first token came {wait:.1f} s after the command (target 20)")
        while (now := status(client))[0] == "running" and now[2] < NEARLY_DONE:
            paces[now[1]].append(pace(client, args.model))
            rest = time.monotonic() + REST_SECONDS
            while time.monotonic() < rest and status(client)[2] < NEARLY_DONE:
                time.sleep(1)
        with ThreadPoolExecutor(CLIENTS) as pool:
            runs = [pool.submit(through_the_switch, client, args.model) for _ in range(CLIENTS)]
        pauses = [pause for run in runs for pause in run.result()]
        state = status(client)[0]
        verdicts.check(state == "done", f"Calibration was {state} after {time.monotonic() - start:.0f} s")
    alone += exact_paces(serve, args.model)

    failed, longest = pauses.count(None), max(filter(None, pauses), default=0)
    finding = (
        f"{failed} of {len(pauses)} streams failed up to and through the switch. The longest pause: {longest:.2f} s"
    )
    verdicts.check(bool(pauses) and not failed, finding)
    print(f"With no calibration, a stream gets {median(alone):.1f} tokens a second")
    for stage, rates in paces.items():
        kept, least = median(rates) / median(alone), min(rates) / median(alone)
        finding = (
            f"In the stage {stage!r} it keeps {kept:.0%} (target 80%). The slowest of {len(rates)} kept {least:.0%}"
        )
        verdicts.check(kept >= 0.8, finding)
    return verdicts.missed


if __name__ == "__main__":
    sys.exit(main())
