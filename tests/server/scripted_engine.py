"""An engine that says its prompt back and then EOS. A request picks a fault by its seed.

A salted prompt that it has seen with the same salt is cached, all but its last token.
"""

import ctypes
import itertools
import logging
import os
import signal
import sys
import time

from aquaserve.engine.info import CacheUsage, EngineInfo, EngineStats, PathLoss
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.worker.request import EngineOutput, Logprob

EOS = 2
INFO = EngineInfo(
    vocab_size=512,
    max_model_len=400_000,
    eos_token_ids=frozenset({EOS}),
    cache_mode="exact",
    block_size=16,
    num_blocks=25_000,
    cache_bytes=1 << 20,
    bits_per_value=16.0,
    summary=("A scripted engine",),
    losses=(PathLoss("record", 0.004, 0.006, 2048), PathLoss("hot", 0.001, -0.002, 512)),
)
HOLDINGS = (
    CacheUsage("hot", "device", 2, 900),
    CacheUsage("record", "device", 5, 1000),
    CacheUsage("record", "disk", 8, 1600),
)

SLOW, STUCK, REFUSED, BREAKS_ADD, FAILS, FAILS_LATE, BREAKS_STEP, FREEZES, WARNS, TOO_COMPLEX = range(9001, 9011)
SLEEPS, HOGS_THE_GIL, DEADLOCKS = range(9011, 9014)


class ScriptedEngine:
    info = INFO

    def __init__(self):
        self._running = {}
        self._generated = self._queries = self._hits = 0
        self._seen = set()

    @property
    def busy(self):
        return bool(self._running)

    def add(self, request):
        if request.params.seed == REFUSED:
            raise InvalidRequest("The request can never fit the cache.", "prompt")
        if request.params.seed == BREAKS_ADD:
            raise KeyError("a bug")
        salt = request.params.cache_salt
        cached = len(request.prompt) - 1 if salt and (salt, request.prompt) in self._seen else 0
        self._seen.add((salt, request.prompt))
        self._queries += len(request.prompt)
        self._hits += cached
        self._running[request.id] = self._outputs(request, cached)

    def abort(self, id):
        self._running.pop(id, None)

    def reset_prefix_cache(self, disk):
        self._seen.clear()
        return []

    def step(self):
        outputs = [output for script in self._running.values() if (output := next(script))]
        self._generated += len(outputs)
        for output in outputs:
            if output.finish:
                del self._running[output.id]
        return outputs

    def stats(self):
        running = len(self._running)
        return EngineStats(
            running=running,
            cache_usage=min(1, running / 64),
            holdings=HOLDINGS,
            preemptions=3,
            prefix_queries=self._queries,
            prefix_hits=self._hits,
            rebuilds=11,
            expert_load=((self._generated, 0), (0, 7)),
        )

    def _outputs(self, request, cached):
        params = request.params
        if params.seed == BREAKS_STEP:
            raise RuntimeError("a kernel failed")
        if params.seed == FREEZES:
            os.kill(os.getpid(), signal.SIGSTOP)
        if params.seed == SLEEPS:
            time.sleep(2)
        if params.seed == HOGS_THE_GIL:
            sys.setswitchinterval(60)
            end = time.monotonic() + 1.5
            while time.monotonic() < end:
                pass
        if params.seed == DEADLOCKS:
            ctypes.PyDLL(None).sleep(600)  # which keeps the GIL
        if params.seed == WARNS:
            logging.getLogger("aquaserve").warning("The kernels are slow.")
        if params.seed == TOO_COMPLEX:
            yield EngineOutput(request.id, finish="error", error="Its grammar is too complex.", error_code="grammar")
        if params.seed == STUCK and params.reports_progress:
            yield EngineOutput(request.id, progress=3)
        while params.seed == STUCK:  # as in an endless prefill
            time.sleep(0.005)
            yield None
        scores = None
        if params.prompt_logprobs is not None:
            scores = tuple(_score(token, params.prompt_logprobs) for token in request.prompt[1:])
        if params.max_tokens == 0:
            yield EngineOutput(request.id, prompt_logprobs=scores, finish="length", cached_tokens=cached)
        said = (*(token for token in request.prompt if token != EOS), EOS)
        for count, token in enumerate(itertools.cycle(said), 1):
            if params.seed == SLOW:
                time.sleep(0.01)
            if params.seed == FAILS or (params.seed == FAILS_LATE and count == 20):
                yield EngineOutput(request.id, finish="error", error="The logits are not finite.")
            if params.seed == FAILS_LATE:
                time.sleep(0.01)
            stop = token in params.stop_token_ids or (token == EOS and not params.ignore_eos)
            finish = "stop" if stop else "length" if count == params.max_tokens else None
            logprob = None if params.logprobs is None else _score(token, params.logprobs)
            yield EngineOutput(request.id, token, logprob, scores, finish, cached_tokens=cached)
            scores, cached = None, 0


def _score(token, alternatives):
    """The token itself comes third, and its log-probability tells which token it is."""
    value = -1 - token / 1000
    top = [(510, -0.5), (100, -0.75), (token, value), *((101 + rank, -2.0 - rank) for rank in range(17))]
    return Logprob(value, tuple(top[:alternatives]))


def load(model, config):
    return ScriptedEngine()


def refuse_to_load():
    raise UserError("The architecture Mamba is not supported.")


def crash_on_load():
    raise ZeroDivisionError


def never_load():
    print("loading", os.getpid(), flush=True)
    time.sleep(60)
