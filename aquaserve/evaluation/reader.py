"""Reads texts and answers prompts through the generation path that serves, so that `eval` measures what users get."""

import asyncio
from collections.abc import Sequence

import torch
from torch import Tensor

from aquaserve.calibration.loss import Reader, path_bits, path_config
from aquaserve.engine.client import InProcessClient
from aquaserve.engine.engine import Engine
from aquaserve.evaluation.fp8 import simulate_fp8
from aquaserve.frontend.frontend import Frontend, GenerationFailed
from aquaserve.frontend.input_processor import InputProcessor
from aquaserve.frontend.request import ChoiceOutput, GenerationRequest
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.loading.model import Model
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import SamplingParams

STEP_TOKENS = 8192  # records are rebuilt once a step, so few steps are quickest
_HIDDEN_STATES_ONLY = SamplingParams(max_tokens=0, hidden_states=True)


class EngineReader(Reader):
    """A Reader that goes through a Frontend. Readers share one model, so their engines stay in this process."""

    def __init__(
        self, model: Model, bundle: Bundle | None, path: str, context: int, tokenizer: Tokenizer, sequences: int = 1
    ) -> None:
        """`path` is one of the cache's, or "fp8"."""
        own = "exact" if path == "fp8" else path
        self.engine = Engine(model, path_config(own, context, min(context, STEP_TOKENS), sequences), bundle)
        self.head, self.bits = model.decoder, 8 if path == "fp8" else path_bits(model.decoder.spec, bundle, path)
        if path == "fp8":
            self.engine.runner.peers.run(simulate_fp8, self.engine.runner)
        client = InProcessClient(self.engine.info, self.engine.run)
        self.frontend = Frontend(client, InputProcessor(client, tokenizer, SamplingParams()))

    def complete(self, requests: Sequence[GenerationRequest]) -> list[ChoiceOutput]:
        try:
            return asyncio.run(self.frontend.complete(*map(self.frontend.inputs.prepare, requests)))
        except GenerationFailed as error:
            raise UserError(str(error)) from None

    def states(self, row: Sequence[int]) -> Tensor:
        (choice,) = self.complete([GenerationRequest([row], _HIDDEN_STATES_ONLY)])
        return torch.cat(list(choice.hidden_states))
