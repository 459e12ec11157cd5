import json
import re
import sys
from functools import reduce

import jsonschema
import pytest

from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.tools.formats import FORMATS
from tests.server.replies import Chat, calls_of, tool
from tests.tokenizer import tiny_tokenizers


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def referring(definition):
    return record(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": definition}}


SCHEMAS = [
    record(name={"type": "string", "maxLength": 5}, age={"type": "integer", "minimum": -3, "maximum": 120}),
    referring({"anyOf": [{"enum": ["é\x7f", '"\n', None]}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]}),
    {"type": "array", "items": {"type": "string", "pattern": "^[a-c/]{2}$"}, "minItems": 2},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
]
PARAMETERS = {"find": referring({"type": "boolean"}), 'g"o': referring({"enum": [1, 2]}), "rest": record()}
TOOLS = [tool(name, None if name == "rest" else schema) for name, schema in PARAMETERS.items()]


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.fixture(scope="module")
def chat():
    return Chat(tiny_tokenizers.byte_level())


@pytest.fixture(
    scope="module",
    params=[(format, tags) for format in FORMATS if format != "openai" for tags in ("spelled", "tokens")],
)
def caller(request):
    format, tags = request.param
    pretrained = tiny_tokenizers.tagged(True) if tags == "tokens" else tiny_tokenizers.byte_level()
    return Chat(pretrained, tool_parser=format)


def written(caller, name, arguments):
    return caller.inputs.tokenizer.template.tool_format.write([{"name": name, "arguments": arguments}])[0]


@pytest.mark.parametrize("schema", [*SCHEMAS, None])
def test_random_answers_validate_or_finish_with_length(chat, schema):
    body = formatted(schema) if schema else {"response_format": {"type": "json_object"}}
    finished = [choice for choice in chat.babbles(12, **body) if choice.finish_reason != "length"]
    assert len(finished) >= 6
    for choice in finished:
        jsonschema.validate(json.loads(choice.message.content), schema or {"type": "object"})


def test_choices_and_regexes_hold_on_every_kind_of_tokenizer(make_pretrained):
    chat, choices, regex = Chat(make_pretrained()), [" the", '"\\\n\x7f\0', "🙂", "", "</s>"], r" ?\d/[é語]\w\n"
    answers = {
        choice.message.content
        for choice in chat.babbles(40, "", structured_outputs={"choice": choices}, logit_bias={"2": -3})
    }
    assert answers == set(choices)
    for choice in chat.babbles(5, structured_outputs={"regex": regex}):
        assert re.fullmatch(regex, choice.message.content, re.ASCII)


def test_many_choices_and_many_optional_properties_work(chat):
    assert chat.allows("item 8191", guided_choice=[f"item {number}" for number in range(8192)])
    assert chat.allows('{"p7":1,"p499":2}', guided_json={"properties": {f"p{number}": {} for number in range(500)}})


def test_each_spelling_of_a_constraint_gives_the_same_grammar(chat):
    def grammar(**body):
        return chat.plan(**body).choices[0][1].grammar

    schema = SCHEMAS[0]
    assert grammar(**formatted(schema)) == grammar(structured_outputs={"json": json.dumps(schema)})
    assert grammar(**formatted(schema)) == grammar(guided_json=schema) != grammar(guided_json={})
    assert grammar(response_format={"type": "json_object"}) == grammar(structured_outputs={"json_object": True})
    assert grammar(guided_regex="^a+$") == grammar(structured_outputs={"regex": "^a+$"})
    assert grammar(guided_choice=["a"]) == grammar(structured_outputs={"choice": ["a"]})
    assert grammar(response_format={"type": "text"}, structured_outputs={}, tools=TOOLS) is None


def test_whitespace_is_bounded_whatever_the_schema_asks(chat):
    body = formatted(SCHEMAS[2] | {"x-guidance": {"whitespace_pattern": r"\s+"}})
    assert chat.allows('[\n    "aa", "bb"\n]', **body)
    for gap in ("  ", "\n\n", "\n" + " " * 25):
        assert not chat.allows(f'["aa",{gap}"bb"]', **body)
        assert not chat.allows(f'["aa","bb"]{gap}', **body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (formatted(record(a=record(b={"type": "string", "pattern": "(a"}))), "'a.b': invalid regex: unclosed group"),
        (formatted({"type": "string", "minLength": 2, "maxLength": 1}), "Unsatisfiable"),
        (formatted({"type": "word"}), "word"),
        (formatted({"$ref": "other.json"}), "other.json"),
        (formatted({"$ref": "#"}), "no text matches"),
        (formatted({"maximum": float("nan")}), ""),
        (formatted(reduce(lambda inner, _: {"items": inner}, range(64), {})), "nested more than 64"),
        (formatted({"const": "x" * 2**18}), "longer than 262144"),
        ({"guided_regex": "(?=a)b"}, "look-around"),
        ({"guided_regex": "a" * 8193}, "longer than 8192"),
        (
            {"tools": [*TOOLS, tool("f", referring({"type": "word"}))], "tool_choice": "required"},
            "'f', the property 'a'",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_a_line_that_names_the_field_and_the_cause(chat, body, cause):
    with pytest.raises(InvalidRequest, match=rf"^Cannot enforce {next(iter(body))}: [^\n]*{cause}[^\n]*\.$"):
        chat.plan(**body)


def test_without_llguidance_only_constraints_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    chat = Chat(tiny_tokenizers.byte_level())
    assert chat.plan(tools=TOOLS).calling
    with pytest.raises(InvalidRequest, match="lacks the package llguidance"):
        chat.plan(guided_regex="a")


def test_required_calls_name_a_tool_and_fit_its_parameters(caller):
    choices = list(caller.babbles(24, tools=TOOLS, tool_choice="required"))
    assert {(choice.message.content, choice.finish_reason) for choice in choices} == {(None, "tool_calls")}
    calls = [call for choice in choices for call in calls_of(choice)]
    assert {name for name, _ in calls} == set(PARAMETERS)
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), PARAMETERS[name])


def test_a_named_function_is_called_once(caller):
    for choice in caller.babbles(3, ",", tools=TOOLS, tool_choice=tool("find")):
        assert ([name for name, _ in calls_of(choice)], choice.finish_reason) == (["find"], "tool_calls")


@pytest.mark.parametrize("format", ["hermes", "granite"])
def test_required_calls_may_be_several_only_if_parallel(format):
    chat = Chat(tiny_tokenizers.tagged(), tool_parser=format)
    text = "\n".join(FORMATS[format].write([{"name": "rest", "arguments": {}}] * 2))
    for parallel in (True, False):
        assert chat.allows(text, tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel) == parallel


def test_a_strict_tool_is_held_to_its_parameters_and_text_stays_free(caller):
    tools = [tool("find", PARAMETERS["find"], strict=True), tool("lax", PARAMETERS["find"])]
    texts = ["Any {text}.", written(caller, "find", {"a": True}), written(caller, "lax", {"a": 5})]
    assert all(caller.allows(text, tools=tools) for text in texts)
    assert not caller.allows(written(caller, "find", {"a": 5}), tools=tools)


def test_with_a_format_and_tools_a_reply_is_either(caller):
    body = formatted(record(n={"type": "integer"})) | {"tools": TOOLS}
    texts = ['{"n": 1}', written(caller, "rest", {}), "Text", '{"n": true}']
    assert [caller.allows(text, **body) for text in texts] == [True, True, False, False]
