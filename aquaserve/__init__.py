"""An OpenAI-compatible LLM server that keeps its KV cache at 2 bits a value.

The public surface is the `aquaserve` command, its HTTP routes, its stored formats, the names here and `aquaserve.moe`.
Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING

from aquaserve.llm.params import SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt
from aquaserve.system.version import __version__ as __version__

__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

if TYPE_CHECKING:
    from aquaserve.llm.api import LLM
    from aquaserve.llm.results import CompletionOutput, RequestOutput
else:

    def __getattr__(name: str) -> type:
        """Imports the rest on first use. That takes seconds, which the command and the engine must not pay."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"aquaserve.llm.{'api' if name == 'LLM' else 'results'}"), name)
