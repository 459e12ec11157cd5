"""Reads texts through the generation path that serves, so that `eval` measures what users get."""

import asyncio
from collections.abc import Sequence

import torch
from torch import Tensor

from aquaserve.calibration.loss import HIDDEN_STATES_ONLY, Reader
from aquaserve.engine.client import InProcessClient
from aquaserve.frontend.frontend import Frontend, GenerationFailed
from aquaserve.frontend.input_processor import InputProcessor
from aquaserve.frontend.request import GenerationRequest
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.loading.model import Model
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.tokenizer import Tokenizer


class FrontendReader(Reader):
    """A Reader that goes through a Frontend. Readers share one model, so their engines stay in this process."""

    def __init__(self, model: Model, bundle: Bundle | None, path: str, context: int, tokenizer: Tokenizer) -> None:
        super().__init__(model, bundle, path, context)
        client = InProcessClient(self.engine.info, self.engine.run)
        self.frontend = Frontend(client, InputProcessor(client, tokenizer, HIDDEN_STATES_ONLY))

    def states(self, row: Sequence[int]) -> Tensor:
        prepared = self.frontend.inputs.prepare(GenerationRequest([row], HIDDEN_STATES_ONLY))
        try:
            (choice,) = asyncio.run(self.frontend.complete(prepared))
        except GenerationFailed as error:
            raise UserError(str(error)) from None
        return torch.cat(list(choice.hidden_states))
