"""`aquaserve run-batch`, on the engine that says its prompt back."""

import json
import os
import signal
import subprocess
import sys

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from aquaserve.cli.main import main
from aquaserve.server.batch.journal import open_journal
from tests.server.live_server import eventually
from tests.server.scripted_engine import BREAKS_STEP, FAILS, SLOW, load

SCRIPTED = """
import sys, aquaserve.cli.main, aquaserve.engine.loop, tests.server.scripted_engine
aquaserve.engine.loop.load_engine = tests.server.scripted_engine.load
sys.exit(aquaserve.cli.main.main())
"""


def row(id, url="/v1/completions", **body):
    return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body})


@pytest.fixture
def words(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    files = "-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")
    return [
        "run-batch",
        *files,
        "--model",
        str(tiny[0]),
        "--kv-cache=exact",
        "--served-model-name=m",
        "--chat-template={{ messages[0].content }}",
    ]


@pytest.fixture
def run(words, tmp_path, monkeypatch):
    def run(*lines, status=0, flags=(), scripted=True, encoding="utf-8"):
        if scripted:
            monkeypatch.setattr("aquaserve.engine.loop.load_engine", load)
        if lines:
            (tmp_path / "in.jsonl").write_text("\r\n".join(lines), encoding)
        assert main([*words, *flags]) == status
        output = tmp_path / "out.jsonl"
        return list(map(json.loads, output.read_text().splitlines())) if output.exists() else None

    return run


def test_each_route_is_answered_in_order_and_a_bad_row_fails_alone(run, tmp_path):
    results = run(
        row("chat", "/v1/chat/completions", model="m", messages=[{"role": "user", "content": "Café"}], stream=True),
        '{"custom_id": "cut',
        row("slow", prompt="slowly", seed=SLOW),
        "",
        row("slow", prompt="again"),
        row("hot", prompt="a", temperature=-1),
        row("other", prompt="a", model="gpt-4o"),
        row("vector", "/v1/embeddings", input="a"),
        row("fails", prompt="a", seed=FAILS),
        row("response", "/v1/responses", input="Hi"),
        encoding="utf-16",
    )
    assert [(one["custom_id"], one["response"] and one["response"]["status_code"]) for one in results] == [
        *(("chat", 200), (None, None), ("slow", 200), ("slow", None), ("hot", 400)),
        *(("other", 404), ("vector", None), ("fails", 500), ("response", 200)),
    ]
    assert ChatCompletion(**results[0]["response"]["body"]).choices[0].message.content == "Café"
    assert Completion(**results[2]["response"]["body"]).choices[0].text == "slowly"
    assert Response(**results[8]["response"]["body"]).output_text == "Hi"
    causes = (
        "Line 2 is not JSON",
        "Line 5 has the custom_id of line 3",
        "temperature",
        "does not exist",
        "as its url",
        "finite",
    )
    errors = [one["error"]["message"] for one in results if one["error"]]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_killed_run_goes_on_and_reuses_only_answers_to_the_same_requests(run, words, tmp_path, pytestconfig):
    rows = [
        row("a", prompt="kept"),
        row("b", prompt="edited"),
        row("c", prompt="endless", seed=SLOW, ignore_eos=True, max_tokens=99_999),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    journal = tmp_path / "out.jsonl.partial"
    with subprocess.Popen([sys.executable, "-c", SCRIPTED, *words], cwd=pytestconfig.rootpath) as process:
        try:
            eventually(lambda: journal.exists() and journal.read_text().count("\n") == 2, 180)
        finally:
            os.kill(process.pid, signal.SIGKILL)
    earlier = {one["custom_id"]: one for one in map(json.loads, journal.read_text().splitlines())}
    with journal.open("a") as file:
        file.write('{"id": "torn')
    results = run(rows[0], row("b", prompt="anew"), row("c", prompt="short"))
    assert results[0] == earlier["a"] and not journal.exists()
    assert [one["response"]["body"]["choices"][0]["text"] for one in results] == ["kept", "anew", "short"]


def test_when_the_engine_dies_no_row_is_blamed_for_it(run, tmp_path, capsys):
    assert (
        run(
            row("a", prompt="a"),
            row("b", prompt="b" * 9, seed=SLOW),
            row("c", prompt="a", seed=BREAKS_STEP),
            status=1,
            flags=["--max-num-seqs=1"],
        )
        is None
    )
    assert "same command again" in capsys.readouterr().err
    assert [one["error"] for one in map(json.loads, (tmp_path / "out.jsonl.partial").read_text().splitlines())] == [
        None
    ]


def test_a_real_engine_answers(run):
    (result,) = run(row("a", prompt=[5, 6], max_tokens=3, ignore_eos=True), scripted=False, flags=["-tp", "1"])
    assert result["response"]["body"]["usage"]["completion_tokens"] == 3


def test_what_cannot_work_is_refused_before_a_model_is_loaded(run, tmp_path, capsys):
    def refusal(*lines, flags=()):
        run(*lines, status=1, flags=[*flags, "--model=./absent"])
        return capsys.readouterr().err

    assert "no request in OpenAI's batch format. Line 1" in refusal('{"prompt": "a"}')
    assert "would overwrite" in refusal(row("a", prompt="a"), flags=["-o", str(tmp_path / "in.jsonl")])
    assert "not a plain file" in refusal(flags=["-o", str(tmp_path)])
    assert "not URLs" in refusal(flags=["-i", "https://example.invalid/in.jsonl"])
    with open_journal(tmp_path / "out.jsonl"):
        assert "Another run" in refusal()
