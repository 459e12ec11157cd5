"""The shapes of the release's JSON.

A shape is a type or a union of types, a value that must be equal, a list of the one shape that all items have, or a
dictionary of shapes. An object may have more keys than its shape, except those that are marked ABSENT.
"""

import json
import types
import typing

ABSENT = object()
NUMBER = int | float


def assert_shape(value, shape, path="$"):
    if isinstance(shape, dict):
        assert isinstance(value, dict), f"{path} is {value!r}"
        for key, inner in shape.items():
            assert (key in value) == (inner is not ABSENT), f"{path}.{key} is {value.get(key, 'absent')!r}"
            if key in value:
                assert_shape(value[key], inner, f"{path}.{key}")
    elif isinstance(shape, list):
        (inner,) = shape
        assert isinstance(value, list) and value, f"{path} is {value!r}"
        for index, item in enumerate(value):
            assert_shape(item, inner, f"{path}[{index}]")
    elif isinstance(shape, type | types.UnionType):
        assert type(value) in (typing.get_args(shape) or (shape,)), f"{path} is {value!r}"  # so True is not an int
    else:
        assert type(value) is type(shape) and value == shape, f"{path} is {value!r}, not {shape!r}"


def events(lines):
    """The JSON of a stream's events, which must end with [DONE]."""
    *data, done = [line for line in lines if line]
    assert done == "data: [DONE]" and all(line.startswith("data: ") for line in data)
    return [json.loads(line.removeprefix("data: ")) for line in data]


def error(kind="invalid_request_error", param=None, code=None):
    return {"error": {"message": str, "type": kind, "param": param, "code": code}}


USAGE = {
    "prompt_tokens": int,
    "completion_tokens": int,
    "total_tokens": int,
    "prompt_tokens_details": {"cached_tokens": int},
}
COMPLETION_LOGPROBS = {"tokens": [str], "token_logprobs": [NUMBER], "top_logprobs": [dict], "text_offset": [int]}
_TOKEN = {"token": str, "logprob": NUMBER, "bytes": [int]}
CHAT_LOGPROBS = {"content": [_TOKEN | {"top_logprobs": [_TOKEN]}]}
TOOL_CALL = {"id": str, "type": "function", "function": {"name": "catch", "arguments": str}}
