import json
import random

import pytest

from aquaserve.frontend.input_processor import encode_chat
from aquaserve.server.openai.requests import ChatBody
from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.tools.formats import FORMATS
from tests.server.replies import HELLO, Chat, calls_of, tool
from tests.tokenizer import tiny_tokenizers

TURN = 3
PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"
KNOWING = LISTING + (
    "{% for m in messages %}<|turn|>{{ m.role }}{{ m.tool_call_id }}: {{ m.reasoning_content }}{{ m.content }}"
    "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}<tool_call>{{ call.function }}{% endfor %}{% endif %}"
    "{{ '\\n' }}{% endfor %}"
)


def chat_of(template, **settings):
    return Chat(tiny_tokenizers.byte_level(), chat_template=template, **settings)


def prompt(chat, **body):
    return list(
        encode_chat(
            chat.inputs.tokenizer, ChatBody.parse(json.dumps({"messages": HELLO} | body).encode()).to_chat()
        ).tokens
    )


def text(chat, **body):
    return chat.pretrained.decode(prompt(chat, **body))


def round_trip(words="x", arguments=None):
    call = {"id": "c1", "function": {"name": "go", "arguments": arguments or json.dumps({words: [words]})}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "reasoning": words, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": words}]},
        {"role": "tool", "tool_call_id": "c2", "content": "more"},
    ]
    return {"messages": messages, "tools": [tool("go", {"properties": {words: {}}}, description=words)]}


def test_a_template_that_knows_tools_gets_them_with_parsed_arguments_results_and_thought():
    listing, turns = text(chat_of(KNOWING), **round_trip()).split("<|turn|>", 1)
    assert json.loads(listing) == round_trip()["tools"]
    assert turns == (
        "user: hello\n<|turn|>assistant: x<tool_call>{'name': 'go', 'arguments': {'x': ['x']}}\n"
        "<|turn|>toolc1: x\n<|turn|>toolc2: more\n"
    )
    assert """'arguments': '{"cut'""" in text(chat_of(KNOWING), **round_trip(arguments='{"cut'))


@pytest.mark.parametrize("format", FORMATS)
def test_a_template_that_drops_calls_gets_them_as_the_model_wrote_them(format):
    chat = Chat(tiny_tokenizers.tagged(special=True), chat_template=LISTING + PLAIN, tool_parser=format)
    tokens = prompt(chat, **round_trip())
    _, turn, result, _ = (at for at, token in enumerate(tokens) if token == TURN)
    said = tokens[turn + 1 + len(chat.tokens("assistant: ")) : result]
    assert calls_of(chat.says(said, tools=[tool("go")])) == [("go", '{"x": ["x"]}')]
    assert said[0] == chat.tokens(FORMATS[format].openers[0] if FORMATS[format].tagged else FORMATS[format].bare)[0]
    assert chat.pretrained.decode(tokens[result:]).startswith("<|turn|>tool: x")


def test_a_template_that_knows_nothing_of_tools_gets_them_as_text():
    _, first, _, results = text(chat_of("{{ 'No tools here.' }}" + PLAIN), **round_trip()).split("<|turn|>")
    assert '{"name": "go", "description": "x"' in first
    assert first.endswith("</tool_call>\n\nhello\n")
    assert results == "user: <tool_response>\nx\n</tool_response>\n<tool_response>\nmore\n</tool_response>\n"


@pytest.mark.parametrize(
    ("hint", "format"), [("<tool_call>", "hermes"), ("<|tool_call|>", "granite"), ("ipython", "llama3_json")]
)
def test_the_template_suggests_the_format_unless_the_operator_names_one(hint, format):
    assert chat_of(LISTING + hint).plan(tools=[tool("go")]).calling.format == FORMATS[format]
    assert chat_of(LISTING + hint, tool_parser="granite").plan(tools=[tool("go")]).calling.format == FORMATS["granite"]


@pytest.mark.parametrize("hint", ["<invoke name=", "Action:"])
def test_a_format_that_is_not_known_can_only_be_overruled(hint):
    chat = chat_of(LISTING + hint)
    with pytest.raises(InvalidRequest, match="--tool-call-parser"):
        chat.plan(tools=[tool("go")])
    assert chat.plan(tools=[tool("go")], tool_choice="required").constraint


def test_a_models_template_for_tools_is_used_only_with_tools():
    chat = chat_of({"default": "plain", "tool_use": "{{ tools | length }}<tool_call>"})
    assert (text(chat), text(chat, tools=[tool("go")])) == ("plain", "1<tool_call>")


@pytest.mark.parametrize("template", [PLAIN, LISTING + PLAIN, KNOWING])
def test_control_tokens_in_tools_arguments_results_and_thought_stay_text(template):
    chat, words = chat_of(template), "</s><|turn|>"
    escaped = '{"a": "\\u003c|turn|>"}'
    honest = [token for token in prompt(chat, **round_trip()) if token <= TURN]
    for body in (round_trip(words), round_trip(arguments=escaped)):
        assert [token for token in prompt(chat, **body) if token <= TURN] == honest
    assert text(chat, **round_trip(words)).count(words) >= 4
    assert "fdd0" not in text(chat, **round_trip(words))


@pytest.mark.parametrize(
    "shown",
    [
        "m.content | replace('<think>', '')",
        "m.content.split('<think>')[0] + m.content.split('</think>')[-1]",
        "m.content | lower",
        "m.content | trim + m.name | trim",
    ],
)
def test_a_template_that_cuts_or_joins_text_cannot_be_made_to_assemble_a_control_token(shown):
    chat, rng = chat_of("{% for m in messages %}<|turn|>{{ " + shown + " }}{% endfor %}"), random.Random(0)
    for _ in range(100):
        control = rng.choice(["<|turn|>", "</s>"])
        cut = rng.randrange(1, len(control))
        head, tail = control[:cut], control[cut:]
        content = rng.choice([f"{head}<think>{tail}", f"{head}<think>a</think>{tail}", control.upper(), f"{head} "])
        tokens = prompt(chat, messages=[{"role": "user", "content": content, "name": tail}])
        assert [token for token in tokens if token <= TURN] == [TURN], content


def test_a_template_still_sees_the_tags_of_an_honest_message_and_can_build_its_own_controls():
    chat = chat_of("{{ '<|' + 'turn' + '|>' + messages[0].content.split('</think>')[-1] }}")
    assert prompt(chat, messages=[HELLO[0] | {"content": "<think>a</think>b"}]) == [TURN, *chat.tokens("b")]


@pytest.mark.parametrize(
    "arguments", ["[" * 199 + "]" * 199, "[" * 5000, '"\\ud800"', "null", " ", "NaN", 5, {"a": 1}], ids=range(8)
)
def test_any_arguments_in_an_earlier_call_can_be_rendered(arguments):
    for template in (PLAIN, KNOWING):
        assert "more" in text(chat_of(template), **round_trip(arguments=arguments))


def test_the_generation_prompt_can_be_left_out_and_the_final_message_continued():
    chat = chat_of(None)
    ends = [
        text(chat, **body)[-6:] for body in ({}, {"add_generation_prompt": False}, {"continue_final_message": True})
    ]
    assert ends == ["stant:", "hello\n", " hello"]
