"""Picks the parser of a format."""

from aquaserve.tokenizer.tools.calls import ToolCallOptions, ToolCallParser
from aquaserve.tokenizer.tools.json_calls import JsonParser, MistralParser
from aquaserve.tokenizer.tools.keyword_calls import ParameterParser, PythonParser


def make_parser(calling: ToolCallOptions) -> ToolCallParser | None:
    """None for calls in channels, which are told by their tokens and not by their text."""
    format = calling.format
    if "[TOOL_CALLS]" in format.openers:
        return MistralParser(calling)
    if format.syntax == "json":
        return JsonParser(calling)
    if format.syntax == "parameters":
        return ParameterParser(calling)
    return PythonParser(calling) if format.syntax == "python" else None
