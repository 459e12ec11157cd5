import json

import pytest
from pydantic import ValidationError

from aquaserve.frontend.json_limits import MAX_DEPTH, MAX_PARTS, check_parts, excess
from aquaserve.server.http import json_body
from aquaserve.server.openai import output_formats
from aquaserve.server.openai.requests import ChatBody

SAID = {"role": "user", "content": "x"}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_strings_arrays_and_objects_count_and_neither_numbers_nor_what_a_string_spells_do(encoding):
    values = ['\\"[{' * MAX_PARTS, "\\", '"', *[7] * MAX_PARTS, *[[]] * (MAX_PARTS - 4)]
    check_parts(json.dumps(values).encode(encoding))
    with pytest.raises(ValueError, match="more than"):
        check_parts(json.dumps([*values, {}]).encode(encoding))


def test_depth_and_values_are_allowed_up_to_their_limits():
    assert excess([nested(MAX_DEPTH)]) == excess([[1] * MAX_PARTS]) == ""
    assert "deep" in excess([nested(MAX_DEPTH + 1)])
    assert "values" in excess([[1] * MAX_PARTS, [1]])


def test_json_of_too_many_parts_is_never_parsed_wherever_it_is(server, monkeypatch):
    parsed, parse, half = [], json_body.from_json, json.dumps([[]] * (MAX_PARTS // 2))
    for module in (json_body, output_formats):
        monkeypatch.setattr(module, "from_json", lambda text: parsed.append(found := parse(text)) or found)
    for fields, param, parses in [
        ({"unknown": [[]] * MAX_PARTS}, None, 0),
        ({"guided_json": f"[{half}, {half}]"}, "guided_json", 1),
        ({"messages": [called(half)] * 2}, "messages", 1),
    ]:
        parsed.clear()
        error = server.http.post("/v1/chat/completions", json={"messages": [SAID]} | fields).json()["error"]
        assert (error["param"], "arrays and objects" in error["message"], len(parsed)) == (param, True, parses)


@pytest.mark.parametrize("value", [nested(MAX_DEPTH + 1), {"a": [1] * MAX_PARTS}], ids=["deep", "wide"])
def test_a_template_is_given_no_json_past_the_limits(server, value):
    for param, given in {
        "tools": [{"function": {"name": "f", "parameters": value}}],
        "messages": [called(value)],
        "chat_template_kwargs": value,
    }.items():
        reply = server.http.post("/v1/chat/completions", json={"messages": [SAID], param: given})
        assert reply.json()["error"]["message"].startswith(f"The JSON in {param}")


def test_bad_calls_in_many_messages_make_one_error():
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate({"messages": [SAID | {"tool_calls": [1] * 50}] * 50})
    assert caught.value.error_count() == 1
