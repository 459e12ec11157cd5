"""The Python API: `LLM`, with results in OpenAI's dialect or in vLLM's."""
