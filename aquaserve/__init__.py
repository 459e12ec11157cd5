"""An OpenAI-compatible LLM server that keeps its KV cache at 2 bits a value.

The public surface is the `aquaserve` command, its HTTP routes, its stored formats, `aquaserve.LLM` and `aquaserve.moe`.
Every other module is private.
"""

from typing import TYPE_CHECKING

from aquaserve.system.version import __version__ as __version__

__all__ = ["LLM"]

if TYPE_CHECKING:
    from aquaserve.llm import LLM
else:

    def __getattr__(name: str) -> type:
        """Imports `LLM` on first use. That takes seconds, which the command and the engine's process must not pay."""
        if name != "LLM":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from aquaserve.llm import LLM

        return LLM
