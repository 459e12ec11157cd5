import json
import random

import pytest

from aquaserve.tokenizer.tools.calls import ToolCallOptions, join_calls
from aquaserve.tokenizer.tools.formats import FORMATS as EVERY_FORMAT
from aquaserve.tokenizer.tools.parsers import make_parser
from tests.server.replies import Chat, calls_of, tool
from tests.tokenizer import tiny_tokenizers

FORMATS = {name: one for name, one in EVERY_FORMAT.items() if name != "openai"}  # which is read by its tokens
TOOLS = [tool("find"), tool("go")]
TRICKY = '{"q": "a \\"}\\\\\\" </tool_call > 語🙂", "in": [{"name": "go"}]}'
FIND, GO = f'{{"name": "find", "arguments": {TRICKY}}}', '{"name":"go","arguments":{}}'
BOTH = [("find", TRICKY), ("go", "{}")]
REPLIES = [
    ("hermes", f"<tool_call>\n{FIND}\n</tool_call>\n<tool_call>{GO}</tool_call>\n", None, BOTH),
    ("hermes", f"1 < 2, so:\n\n<tool_call>\n{FIND}\n</tool_call>\nDone.", "1 < 2, so:\nDone.", BOTH[:1]),
    ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "go"}</tool_call>', None, [("go", '{"a": 1}')]),
    ("hermes", '<tool_call>{"name": "go", "arguments": "{\\"a\\": 1}"}', None, [("go", '{"a": 1}')]),
    ("hermes", '<tool_call>{"name": "other"}</tool_call>', None, [("other", "{}")]),
    ("granite", f"<|tool_call|>[{FIND}, {GO}]", None, BOTH),
    ("granite", f"<tool_call>[\n  {FIND},\n  {GO}\n]", None, BOTH),
    ("granite", f" [{GO}]", None, BOTH[1:]),
    ("llama3_json", FIND.replace("arguments", "parameters"), None, BOTH[:1]),
    ("llama3_json", f"<|python_tag|>{FIND}; {GO}", None, BOTH),
    ("llama3_json", '{"type": "function", "name": "go", "parameters": {}}', None, BOTH[1:]),
]
NO_CALLS = [" Plain <tool text. \n", "<tool_call> is a tag", '{"name": "Ann", "arguments": {}}', '{"name": "go"}']
NO_CALLS += ["[1] and [2]", '{"a": 1}', "{oops", '<tool_call>{"name": 5}', f"Such as {GO}", "<tool_c"]


@pytest.fixture(scope="module", params=["spelled", "tokens", "special tokens"])
def chats(request):
    def pretrained():
        spelled = request.param == "spelled"
        return tiny_tokenizers.byte_level() if spelled else tiny_tokenizers.tagged("special" in request.param)

    return {name: Chat(pretrained(), tool_parser=name) for name in FORMATS}


def test_calls_are_read_in_each_format_and_their_stream_joins_to_them(chats):
    for format, text, content, calls in REPLIES:
        choice = chats[format].says(text, tools=TOOLS)
        assert (choice.message.content, calls_of(choice), choice.finish_reason) == (content, calls, "tool_calls"), text
        assert len({call.id for call in choice.message.tool_calls}) == len(calls)


def test_what_only_looks_like_a_call_is_content(chats):
    for text in NO_CALLS:
        for format in ("hermes", "granite") if "<tool_call>" in text else FORMATS:
            choice = chats[format].says(text, tools=TOOLS)
            assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_a_call_cut_short_finishes_with_length(chats, finish):
    choice = chats["hermes"].says('<tool_call>{"name": "find", "arguments": {"q": "a', finish, tools=TOOLS)
    assert (calls_of(choice), choice.finish_reason) == ([("find", '{"q": "a')], "length")
    choice = chats["hermes"].says('<tool_call>{"name": "fi', finish, tools=TOOLS, tool_choice="required")
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("", [], "length")


def test_without_parallel_calls_a_reply_ends_at_its_first(chats):
    choice = chats["granite"].says(f"<|tool_call|>[{FIND}, {GO}]", tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(choice), choice.finish_reason) == (BOTH[:1], "tool_calls")


def test_no_call_is_read_when_none_may_be_made(chats):
    for body in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert chats["llama3_json"].says(GO, **body).message.content == GO


def reader(format):
    return make_parser(ToolCallOptions(FORMATS[format], {"find": {}, "go": {}}, required=False, parallel=True))


def test_arguments_and_text_stream_as_they_come():
    hermes = reader("hermes")
    assert hermes.push("a <b") == ("a <b", [])
    _, (first,) = hermes.push('<tool_call>{"name": "find", "arguments": {"q')
    assert (first.name, first.arguments) == ("find", '{"q')
    assert reader("llama3_json").push('{"age": 4')[0] == '{"age": 4'


def test_any_text_is_read_without_fault_and_kept_whole_unless_it_has_a_call():
    rng, called = random.Random(0), 0
    parts = [*'{}[]":,\\ <x', '{"name": "go"', ', "arguments": ', "{}", '"\\ud800"', GO, *tiny_tokenizers.TAGS[2:]]
    parts += [*"()='>\n", "go", "go(", "[go(", "<function=go>", "<parameter=a>", "</function>", "[TOOL_CALLS]go[ARGS]"]
    for _ in range(9000):
        text, one = "".join(rng.choices(parts, k=rng.randrange(10))), reader(rng.choice([*FORMATS]))
        content, deltas = one.push(text)
        rest, last = one.flush()
        calls = join_calls(deltas + last)
        assert [call.index for call in calls] == [*range(one.calls)]
        json.dumps([(call.name, call.arguments) for call in calls], ensure_ascii=False).encode()
        assert calls or content + rest == text
        called += bool(calls)
    assert called > 50
