import pytest

from aquaserve.bench.prompt_file import read_prompts
from aquaserve.system.errors import UserError


def read(tmp_path, name, text, encoding="utf-8", chat=True):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return [(turn.messages[-1]["content"], turn.max_tokens) for turn in read_prompts(tmp_path / name, 9, chat)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_has_a_prompt_on_each_line(tmp_path, encoding):
    assert read(tmp_path, "p.txt", "{Café}?\r\n\r\n Why? \r\n", encoding) == [("{Café}?", 9), ("Why?", 9)]


@pytest.mark.parametrize("name", ["p.jsonl", "prompts"])
def test_json_lines_have_prompts_or_messages_and_may_set_the_output(tmp_path, name):
    text = '{"prompt": "a", "max_tokens": 3.0}\n\n{"messages": [{"role": "user", "content": "b"}], "prompt": null}'
    assert read(tmp_path, name, text) == [("a", 3), ("b", 9)]


@pytest.mark.parametrize(
    "line",
    [
        '["a"]',
        '{"text": "a"}',
        '{"prompt": 1}',
        '{"prompt": " "}',
        '{"messages": []}',
        '{"messages": ["a"]}',
        '{"prompt": "a", "max_tokens": 0}',
        '{"prompt": "a", "max_tokens": true}',
        '{"prompt": "a", "max_tokens": NaN}',
        '{"prompt": "a"',
    ],
)
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(UserError, match=r"p\.jsonl, line 3,"):
        read(tmp_path, "p.jsonl", '{"prompt": "a"}\n\n' + line)


def test_a_table_and_messages_for_the_completions_route_are_refused(tmp_path):
    with pytest.raises(UserError, match="is a table"):
        read(tmp_path, "p.csv", "id,prompt\n1,Why?")
    with pytest.raises(UserError, match="--endpoint completions"):
        read(tmp_path, "p.jsonl", '{"messages": [{"role": "user", "content": "b"}]}', chat=False)


def test_a_json_array_has_strings_or_objects_and_text_may_start_with_a_bracket(tmp_path):
    assert read(tmp_path, "p.json", '[\n "a",\n {"prompt": "b", "max_tokens": 3}\n]', "utf-16") == [("a", 9), ("b", 3)]
    assert read(tmp_path, "prompts", "[INST] a\n[INST] b") == [("[INST] a", 9), ("[INST] b", 9)]
    for text, cause in (('["a", 1]', "item 2,"), ("[]", "no prompts"), ('["a",]', "not valid JSON")):
        with pytest.raises(UserError, match=cause):
            read(tmp_path, "p.json", text)
