"""An OpenAI-compatible LLM server that keeps its KV cache at 2 bits a value.

The public surface is the `aquaserve` command, its HTTP routes, its stored formats and `aquaserve.moe`. Every other
module is private.
"""

__version__ = "0.1.0"
