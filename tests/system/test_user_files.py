import json

import pytest

from aquaserve.system.errors import UserError
from aquaserve.system.user_files import read_chat_template, read_corpus, read_json_lines, read_text

TEXT = "naïve 猫\n\nend\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("café".encode("latin-1"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "NUL"),
        (b" \n", "no text"),
        (None, "No such"),
    ],
)
def test_a_file_that_is_not_text_is_refused_with_the_cause(tmp_path, data, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "text")


def test_json_lines_keep_their_numbers_past_blank_lines_and_joined_files(tmp_path):
    (tmp_path / "a").write_bytes('\ufeff\r\n{"a": "x\u2028y"}\r\n \r\n\ufeff[2]'.encode())
    assert read_json_lines(tmp_path / "a") == [(2, {"a": "x\u2028y"}), (4, [2])]


@pytest.mark.parametrize("line", ['{"a": 1,}', "[" * 100_000, "9" * 5000], ids=["comma", "deep", "long"])
def test_a_line_that_is_not_json_is_named(tmp_path, line):
    (tmp_path / "a").write_text(f"1\n\n{line}\n")
    with pytest.raises(UserError, match="a, line 3, "):
        read_json_lines(tmp_path / "a")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one\n\ntwo"),
        ("a.jsonl", '"one"\n"two"\n'),
        ("a.JSONL", '{"text": "one", "id": "7"}\n\n{"text": ""}\n{"content": "two"}\n'),
        ("a.jsonl.txt", '{"prompt": "o", "completion": "ne"}\n{"prompt": "two"}'),
        ("a", '\n{"messages": [{"content": "one"}, {"tool_calls": []}, {"content": [{"text": "two"}]}]}'),
        ("a.json", '[\n  {"text": "one"},\n  "two"\n]'),
        ("a.json", '{"text": "one"}\n{"text": "two"}'),
        ("a.jsonl", '["one", "two"]'),
    ],
)
def test_a_corpus_is_the_same_as_text_and_as_records(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-16", newline="\r\n")
    assert read_corpus(tmp_path / name) == "one\n\ntwo"


def test_half_an_emoji_in_a_record_becomes_a_replacement_character(tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"text": "a\ud83d"}')
    assert read_corpus(tmp_path / "a.jsonl") == "a\ufffd"


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"q": "one", "a": "two"}', "line 1, needs .* 'q', 'a'"), ('{"text": "one"}\nand prose', "line 2, is not JSON")],
)
def test_a_file_that_may_be_records_or_text_is_refused_unless_it_is_named_txt(tmp_path, content, cause):
    for name in ("a.log", "a.txt"):
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{cause}.*name it .txt"):
        read_corpus(tmp_path / "a.log")
    assert read_corpus(tmp_path / "a.txt") == content


def test_a_chat_template_is_jinja_or_a_file_of_it_or_a_tokenizers_json(tmp_path):
    loop = "{% for m in messages %}\n{%- generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
    template = loop * 50  # too long for a file's name
    (tmp_path / "a.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": template}))
    for given in (template, tmp_path / "a.jinja", tmp_path / "a.json"):
        assert read_chat_template(str(given)) == template


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("chatml", "neither"),
        ("{}", "neither"),
        ("{{ a }}\n{% if %}", "line 2, is not valid Jinja"),
    ],
)
def test_a_mistaken_chat_template_never_becomes_the_prompt(tmp_path, content, cause):
    if content:
        (tmp_path / "a").write_text(content)
    with pytest.raises(UserError, match=cause):
        read_chat_template(str(tmp_path / "a"))
