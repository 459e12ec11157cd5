import enum
import json
import logging
import pathlib
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

from aquaserve.frontend import grammar_trial
from aquaserve.frontend.grammar_trial import GrammarTrial
from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.tools.formats import FORMATS
from tests.server.replies import Chat, tool
from tests.tokenizer import tiny_tokenizers


class Cod(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cod"] = "cod"


class Eel(pydantic.BaseModel, extra="forbid"):
    kind: Literal["eel"] = "eel"
    long: bool = False


class Sea(enum.StrEnum):
    NORTH = "north"


@pytest.fixture(scope="module")
def chat():
    return Chat(tiny_tokenizers.byte_level())


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Annotated[Cod | Eel, pydantic.Field(discriminator="kind")], {"kind": "eel", "long": True}, {}),
        (Annotated[Cod | Eel, pydantic.Field(discriminator="kind")], {"kind": "cod"}, {"kind": "cod", "long": True}),
        (Decimal, 1.5, None),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50", "-."),
        (set[int], [1, 2], ["a"]),
        (dict[Sea, int], {"north": 1}, {"south": 1}),
        (dict[Annotated[str, pydantic.Field(pattern="^a")], int], {"ab": 1}, {"ab": "c"}),
        (
            {"propertyNames": {"enum": ["a b", "c-d."]}, "required": ["a b"]},
            {"a b": 1, "c-d.": 2},
            {"a b": 1, "c-de": 2},
        ),
        (pathlib.Path, "/tmp", 5),
        (pydantic.UUID4, str(uuid.UUID(int=1)), "cod"),
        (tuple[int, str], [1, "a"], ["a", 1]),
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
            {"a": None},
            {"a": 1},
        ),
        ({"anyOf": [{"not": {}}, {"type": "number", "maximum": 1.7976931348623157e308}]}, 1, "a"),
        ({"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]\b@x$"}, "a.b@x", "a.b@y"),
        (
            {"type": "object", "properties": {"not": {"const": 1}, "format": {}}, "minProperties": 1},
            {"not": 1},
            {"not": 2},
        ),
        ({"type": "string", "pattern": "^(?!\\.?$)[0-9]*\\.?[0-9]*$"}, "1.", ""),
    ],
)
def test_what_pydantic_and_zod_write_is_enforced_as_far_as_it_can_be(chat, kind, good, bad):
    schema = kind if isinstance(kind, dict) else pydantic.TypeAdapter(kind).json_schema()
    assert [chat.allows(json.dumps(value), guided_json=schema) for value in (good, bad)] == [True, False]


def test_what_is_let_go_is_logged_once_and_fails_no_other_tool(chat, caplog):
    caplog.set_level(logging.INFO, "aquaserve")
    tools = [tool("odd\nname", {"properties": {"ids": {"type": "array", "uniqueItems": True}}}), tool("plain")]
    for _ in range(2):
        assert chat.plan(tools=tools, tool_choice="required").constraint
    assert caplog.messages == ["In the schema of 'odd\\nname', these are not enforced: 'uniqueItems at ids'"]


def test_a_schema_is_enforced_wherever_a_client_puts_it(chat):
    schema = {"type": "object", "properties": {"fish": {"enum": ["cod"]}}}
    for body in (
        {"response_format": {"type": "json_object", "schema": schema}},
        {"response_format": {"type": "json_schema", "schema": schema}},
        {"response_format": {"type": "json_schema", "json_schema": schema}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": schema}}},
        {"response_format": {"type": "json_object"}, "json_schema": schema},
        {"format": schema},
    ):
        assert [chat.allows(f'{{"fish": "{fish}"}}', **body) for fish in ("cod", "eel")] == [True, False], body


def test_a_grammar_is_not_blamed_for_a_process_that_was_killed(monkeypatch):
    start, kills = grammar_trial.start_child, iter([True, True, True, False])

    def started(*arguments, **options):
        child = start(*arguments, **options)
        if next(kills):
            child.kill()
        return child

    monkeypatch.setattr(grammar_trial, "start_child", started)
    trial = GrammarTrial()
    assert "try again" in trial.fault('start: "a"').result()
    assert trial.fault('start: "a"').result() == ""
    trial.close()


@pytest.mark.parametrize("parser", ["qwen3_coder", "pythonic"])
def test_a_property_may_refer_to_the_whole_schema_but_many_cannot_multiply_it(parser):
    chat = Chat(tiny_tokenizers.byte_level(), tool_parser=parser)

    def calling(count):
        properties = {"n": {"type": "integer"}} | {f"p{i}": {"$ref": "#"} for i in range(count)}
        return {"tools": [tool("f", {"type": "object", "properties": properties})], "tool_choice": "required"}

    texts = (FORMATS[parser].write([{"name": "f", "arguments": {"p0": {"n": n}}}])[0] for n in (1, "a"))
    assert [chat.allows(text, **calling(1)) for text in texts] == [True, False]
    with pytest.raises(InvalidRequest, match="longer than"):
        chat.plan(**calling(2000))
