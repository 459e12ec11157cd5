import json
import random
from itertools import pairwise

import pytest

from aquaserve.tokenizer.tools.calls import ToolCallOptions, join_calls
from aquaserve.tokenizer.tools.formats import FORMATS
from aquaserve.tokenizer.tools.parsers import make_parser
from tests.server.replies import HELLO, Chat, calls_of, tool
from tests.tokenizer import tiny_tokenizers
from tests.tokenizer.tool_templates import TEMPLATES

PROPERTIES = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/Word"}, {"type": "null"}]},
    "from": {"type": "integer"},
    "on": {"type": "boolean"},
    "any-list": {"type": "array"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Word": {"type": "string"}}}
TOOLS = [tool(name, SCHEMA) for name in ("find", "go-on.now")]
ONE_A_REPLY = "llama3_json", "openai"


def random_calls(rng, most):
    def text():
        return "".join(
            rng.choices([*"\"'\\{}[](),=<>/ \n語🙂", "12", "true", "</function>", "go("], k=rng.randrange(9))
        )

    def arguments():
        values = (
            text(),
            rng.choice([None, "12", text()]),
            rng.randrange(-9, 99),
            rng.random() < 0.5,
            [None, {text(): 1.5}],
        )
        return {key: value for key, value in zip(PROPERTIES, values, strict=True) if rng.random() < 0.6}

    return [(rng.choice(TOOLS)["function"]["name"], arguments()) for _ in range(rng.randint(1, most))]


def calling(calls, id="call_of_another_server"):
    functions = ({"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls)
    return {"role": "assistant", "tool_calls": [{"id": f"{id}{i}", "function": one} for i, one in enumerate(functions)]}


def rendered(chat, messages, **body):
    return chat.pretrained.decode(chat.plan(messages=messages, **{"tools": TOOLS} | body).choices[0][0].tokens)


@pytest.fixture(scope="module", params=TEMPLATES)
def named(request):
    name = request.param.partition(",")[0]
    return name, Chat(tiny_tokenizers.tagged(special=name == "openai"), chat_template=TEMPLATES[request.param])


def test_a_call_that_the_template_renders_is_read_back_however_the_stream_is_cut(named):
    (name, chat), rng = named, random.Random(0)
    assert chat.inputs.tokenizer.template.tool_format == FORMATS[name]
    for _ in range(40):
        calls = random_calls(rng, 1 if name in ONE_A_REPLY else 3)
        text = rendered(chat, [*HELLO, calling(calls)], add_generation_prompt=False).partition("assistant:")[2]
        choice = chat.says(text.removesuffix("<|call|>"), tools=TOOLS)
        assert [(called, json.loads(arguments)) for called, arguments in calls_of(choice)] == calls, text
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls"), text
        if parser := make_parser(
            ToolCallOptions(FORMATS[name], dict.fromkeys(("find", "go-on.now"), SCHEMA), False, True)
        ):
            cuts = [0, *sorted(rng.choices(range(len(text)), k=5)), None]
            deltas = [delta for ends in pairwise(cuts) for delta in parser.push(text[slice(*ends)])[1]]
            assert [(call.name, call.arguments) for call in join_calls(deltas + parser.flush()[1])] == calls_of(choice)


def test_another_servers_history_replays_whole(named):
    calls = calling([("find", {"text": "first"}), ("find", {"text": "second"})])
    calls["tool_calls"].append({"id": "cut", "function": {"name": "find", "arguments": '{"text": "third'}})
    results = [
        {"role": "tool", "tool_call_id": one["id"], "content": f"got {i}"} for i, one in enumerate(calls["tool_calls"])
    ]
    text = rendered(named[1], [*HELLO, calls, *results[::-1], {"role": "user", "content": "more"}])
    assert all(text.count(word) == 1 for word in ("first", "second", "third", "got 0", "got 1", "got 2", "more"))
    if named[0] in ONE_A_REPLY:
        assert text.index("third") < text.index("got 2") < text.index("second") < text.index("got 1")


def test_a_call_cut_short_finishes_with_length(named):
    text = rendered(named[1], [*HELLO, calling([("find", {"text": "xyz"})])]).partition("assistant:")[2]
    for finish in ("length",) if named[0] == "openai" else ("length", "stop"):
        assert named[1].says(text.partition("yz")[0], finish, tools=TOOLS).finish_reason == "length"


SHOWN = "{% for m in messages %}{% if SHOWS %}<|turn|>{{ m.role }}:{{ m.content }}{% endif %}{% endfor %}"
OPENS = "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn|>assistant:{% endif %}"


@pytest.mark.parametrize(
    "template",
    [
        "{% if tools %}<|tool_call|>{% endif %}" + SHOWN.replace("SHOWS", "m.role != 'tool'") + OPENS,
        "{% if tools %}<|tool_call|>{% endif %}" + SHOWN.replace("SHOWS", "m.role not in ('tool', 'tool_calls')"),
        SHOWN.replace("SHOWS", "m.content is none or not m.tool_calls") + OPENS,
        SHOWN.replace("SHOWS", "m.role != 'system' or loop.first").replace("m.content", "m.content ~ m['tools']"),
        "{% set tool = 1 %}"
        + SHOWN.replace("SHOWS", "not loop.first or m.role != 'system' or messages[-1].role == 'user'"),
    ],
    ids=["granite 3.0", "no results", "deepseek-r1", "phi-4-mini, with one system message", "mistral nemo"],
)
def test_what_a_template_would_drop_is_given_to_it_in_a_form_that_it_shows(template):
    chat, system = Chat(tiny_tokenizers.tagged(), chat_template=template), {"role": "system", "content": "rules"}
    trip = [calling([("find", {"text": "cod"})], ""), {"role": "tool", "tool_call_id": "0", "content": "caught"}]
    text = rendered(chat, [system, *HELLO, system | {"content": "later"}, *trip])
    assert text.index("rules") < text.index("later") < text.index("cod") < text.index("caught")
    assert text.endswith("assistant:") == (OPENS in template)
    assert "<|tool_call|>" in template or "go-on.now" in text


def test_a_template_that_wants_roles_to_alternate_and_no_system_still_takes_an_agents_chat():
    check = "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate.') }}{% endif %}"
    chat = Chat(
        tiny_tokenizers.byte_level(), chat_template="{% for m in messages %}" + check + "[{{ m.content }}]{% endfor %}"
    )
    roles = "system", "user", "user", "assistant", "assistant", "system", "user"
    messages = [{"role": role, "content": str(i)} for i, role in enumerate(roles)]
    assert rendered(chat, messages, tools=[]) == "[0\n\n1\n\n2][3\n\n4][5\n\n6]"


@pytest.fixture(scope="module")
def channels():
    return Chat(tiny_tokenizers.tagged(True), chat_template=TEMPLATES["openai"], family="gpt_oss")


THOUGHT = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"


def test_channels_are_split_into_reasoning_an_answer_and_a_call(channels):
    choice = channels.says(THOUGHT + "<|channel|>final<|message|>Yes. No.", stop=".")
    assert (choice.message.reasoning, choice.message.content) == ("So.", "Yes")
    call = "<|channel|>commentary to=functions.find <|constrain|>json<|message|>{}"
    choice = channels.says(
        f"{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{call}", tools=TOOLS
    )
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("Wait.", [("find", "{}")], "tool_calls")
    assert channels.tokens("<|call|>")[0] in channels.plan().choices[0][1].stop_token_ids
    assert channels.says("No header").message.content == "No header"


def test_grammars_hold_in_channels(channels):
    final, yes = "<|channel|>final<|message|>", {"guided_choice": ["yes"]}
    assert [channels.allows(text, **yes) for text in (THOUGHT + final + "yes", final + "yes", final + "no", "yes")] == [
        True,
        True,
        False,
        False,
    ]
    call, tools = (
        "<|channel|>commentary to=functions.find <|constrain|>json<|message|>",
        {"tools": TOOLS, "tool_choice": "required"},
    )
    assert [
        channels.allows(THOUGHT + text, **tools) for text in (call + '{"on":true}', call + '{"on":1}', final + "a")
    ] == [True, False, False]


@pytest.mark.parametrize(("family", "reasoning"), [("qwen3", None), ("glm4_moe", "So.")])
def test_a_released_family_keeps_its_reasoning_in_the_text_and_a_newer_one_does_not(family, reasoning):
    chat = Chat(tiny_tokenizers.tagged(), chat_template=tiny_tokenizers.TEMPLATE + "{# </think> #}", family=family)
    assert getattr(chat.says("<think>So.</think>Yes.").message, "reasoning", None) == reasoning
