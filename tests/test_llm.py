"""`aquaserve.LLM`, on a real engine with a tiny model."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import aquaserve
from aquaserve.config.settings import EngineConfig
from aquaserve.kv_cache.bundle import save_bundle
from tests.server.live_server import eventually
from tests.server.scripted_engine import FAILS, SLOW, STUCK, ScriptedEngine, refuse_to_load

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny):
    """Made by a thread that then ends, which must not take the engine with it."""
    options = {"kv_cache": "exact", "kv_cache_memory_bytes": "16M", "chat_template": TEMPLATE}
    with ThreadPoolExecutor(1) as pool:
        made = pool.submit(aquaserve.LLM, tiny[0], **options).result()
    with made:
        yield made


@pytest.fixture
def scripted(tiny, monkeypatch):
    """Makes an LLM whose engine starts at once, and says its prompt back."""
    monkeypatch.setattr("aquaserve.llm.api.partial", lambda *_: ScriptedEngine)
    return lambda: aquaserve.LLM(tiny[0], kv_cache="exact")


def greedy(tiny, ids, count):
    tokens = tiny[1].generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()
    return transformers.AutoTokenizer.from_pretrained(tiny[0]).decode(tokens, skip_special_tokens=True), len(tokens)


def is_gone(pid):
    return not os.path.exists(f"/proc/{pid}")


def test_a_greedy_batch_says_what_transformers_does_in_the_prompts_order(llm, tiny):
    prompts = ["The quick brown fox", "x" * 200, "日本語"]
    ids = transformers.AutoTokenizer.from_pretrained(tiny[0])(prompts).input_ids
    results = llm.generate(prompts, temperature=0, max_tokens=24)
    assert [(one.text, one.completion_tokens) for one in results] == [greedy(tiny, own, 24) for own in ids]
    assert [one.prompt_tokens for one in results] == list(map(len, ids))
    assert llm.generate(ids, temperature=0, max_tokens=24) == results
    assert llm.generate(ids[0], temperature=0, max_tokens=24) == results[:1]
    assert llm.generate([]) == []


def test_a_chat_says_what_transformers_does_also_inside_an_event_loop(llm, tiny):
    async def as_in_a_notebook():
        return llm.chat(HELLO, temperature=0, max_tokens=12)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny[0])
    ids = tokenizer.apply_chat_template(HELLO, chat_template=TEMPLATE, return_dict=True)["input_ids"]
    (answer,) = asyncio.run(as_in_a_notebook())
    assert (answer.text, answer.completion_tokens) == greedy(tiny, ids, 12)
    assert llm.chat([HELLO, HELLO], temperature=0, max_tokens=12) == [answer, answer]


def test_choices_are_seeded_scored_and_stopped_as_over_http(llm):
    options = {"n": 3, "seed": 7, "logprobs": 2, "ignore_eos": True, "max_tokens": 20}
    results = llm.generate(["a", "bb"], **options)
    assert [one.prompt_tokens for one in results] == [2] * 3 + [3] * 3
    assert len({one.text for one in results}) == 6
    assert {(one.finish_reason, len(one.logprobs["tokens"])) for one in results} == {("length", 20)}
    stop = next(letter for letter in results[0].text[3:] if letter.isascii())
    stopped = llm.generate(["a", "bb"], **options, stop=stop)
    assert [one.text for one in stopped] == [one.text.partition(stop)[0] for one in results]


def test_structured_output_and_tool_calls_work(llm):
    assert llm.generate("Well?", structured_outputs={"choice": ["yes", "no"]})[0].text in ("yes", "no")
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    function = {"name": "switch", "parameters": schema | {"additionalProperties": False}}
    tool = {"type": "function", "function": function}
    (answer,) = llm.chat(HELLO, tools=[tool], tool_choice=tool, seed=0)
    (call,) = answer.tool_calls
    assert call["function"]["name"] == "switch" and json.loads(call["function"]["arguments"])["on"] in (True, False)


def test_bad_input_names_its_cause_and_leaves_the_object_usable(llm):
    for method, given, options, kind, message in (
        (llm.generate, "a", {"temprature": 0}, TypeError, "Did you mean temperature"),
        (llm.generate, "a", {"stream": True}, TypeError, "stream is not an option"),
        (llm.generate, "a", {"top_p": float("nan")}, ValueError, "top_p"),
        (llm.generate, ["a", "x" * 2000], {}, ValueError, "Item 1 .* maximum context length"),
        (llm.generate, [5, 301], {}, ValueError, "outside the vocabulary"),
        (llm.generate, {"prompt": "a"}, {}, ValueError, "must be a string"),
        (llm.generate, [["a", "b"]], {}, ValueError, "must be a string"),
        (llm.generate, b"a", {}, TypeError, "bytes"),
        (llm.generate, "a", {"structured_outputs": {"regex": "("}}, ValueError, "structured_outputs"),
        (llm.chat, "Hello", {}, ValueError, "messages"),
        (llm.chat, [{"role": "fish"}], {}, ValueError, r"messages\[0\].role"),
    ):
        with pytest.raises(kind, match=message):
            method(given, **options)
    assert llm.generate("a", max_tokens=3, ignore_eos=True)[0].completion_tokens == 3


def test_bad_options_are_refused_before_an_engine_starts(tiny, monkeypatch):
    monkeypatch.setattr("aquaserve.llm.api.BlockingFrontend", None)
    for options, message in (
        ({"kv_cache": "fp8"}, "adaptive"),
        ({"kv_cache_memory_bytes": -1}, "not a size"),
        ({"max_model_len": 5000}, "only 1024 positions"),
        ({"kv_cache": "exact", "kv_bundle": "b"}, "no effect"),
    ):
        with pytest.raises(ValueError, match=message):
            aquaserve.LLM(tiny[0], **options)
    with pytest.raises(ValueError, match="is a file"):
        aquaserve.LLM(tiny[0] / "config.json")


def test_every_setting_of_the_engine_is_a_keyword_and_those_of_the_server_are_not(tiny, monkeypatch):
    def keep(load, config):
        raise LookupError(config)

    monkeypatch.setattr("aquaserve.llm.api.BlockingFrontend", keep)
    settings = {"max_num_seqs": 3, "max_num_batched_tokens": "1K", "enable_prefix_caching": False, "kv_cache": "exact"}
    with pytest.raises(LookupError) as caught:
        aquaserve.LLM(tiny[0], revision=None, dtype="half", **settings)
    (config,) = caught.value.args
    assert (config.engine, config.model.dtype) == (
        EngineConfig(**settings | {"max_num_batched_tokens": 1024}),
        "float16",
    )
    for name, advice in (("port", "option.$"), ("max_num_seq", "Did you mean max_num_seqs")):
        with pytest.raises(TypeError, match=advice):
            aquaserve.LLM(tiny[0], **{name: 1})
    with pytest.raises(ValueError, match="enforce_eager: 'no' is neither"):
        aquaserve.LLM(tiny[0], enforce_eager="no")


def test_an_engine_that_cannot_start_says_why_and_leaves_no_thread(tiny, monkeypatch):
    monkeypatch.setattr("aquaserve.llm.api.partial", lambda *_: refuse_to_load)
    before = set(threading.enumerate())
    with pytest.raises(RuntimeError, match="Mamba is not supported"):
        aquaserve.LLM(tiny[0], kv_cache="exact")
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "aquaserve"]


def test_ctrl_c_and_a_failed_request_leave_nothing_in_the_engine(scripted):
    def interrupt():
        eventually(lambda: engine.stats.running == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with scripted() as llm:
        engine = llm._runner.client
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a", "b"], seed=STUCK)
        signal.signal(signal.SIGINT, previous)
        eventually(lambda: engine.stats.running == engine.unfinished == 0)
        with pytest.raises(RuntimeError, match="not finite"):
            llm.generate("a", seed=FAILS, n=2, ignore_eos=True, max_tokens=300_000)
        eventually(lambda: engine.stats.running == engine.unfinished == 0)
        assert llm.generate("again")[0].text == "again"


def test_closing_ends_the_engine_and_the_calls_of_other_threads(scripted):
    llm = scripted()
    engine = llm._runner.client
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(llm.generate, "a", seed=SLOW, ignore_eos=True, max_tokens=100_000) for _ in range(2)]
        eventually(lambda: engine.stats.running == 2)
        llm.close()
    assert is_gone(engine.pid)
    assert [repr(call.exception()) for call in calls] == ["RuntimeError('This LLM is closed.')"] * 2
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_a_killed_engine_is_an_error_and_a_dropped_object_ends_its_engine(scripted):
    llm = scripted()
    os.kill(llm._runner.client.pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="was killed"):
        llm.generate("a")
    llm.close()

    pid = scripted()._runner.client.pid
    gc.collect()
    assert is_gone(pid)


def test_a_script_needs_no_main_guard_and_no_close_and_gets_the_compressed_cache(tiny, tiny_bundle, tmp_path):
    save_bundle(tiny_bundle, tmp_path / "bundle")
    (tmp_path / "script.py").write_text(f"""
import logging, sys, aquaserve
print("torch" in sys.modules)
logging.basicConfig(level="INFO")
llm = aquaserve.LLM({str(tiny[0])!r}, kv_bundle="bundle", kv_cache_memory_bytes=1 << 24)
print(llm.generate("x" * 300, max_tokens=5, ignore_eos=True)[0].completion_tokens, llm._runner.client.pid)
""")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    heavy, tokens, pid = done.stdout.split()
    assert (heavy, tokens) == ("False", "5") and is_gone(pid)
    assert "KV cache: adaptive" in done.stderr and "Traceback" not in done.stderr


def test_speculation_is_a_keyword_and_changes_no_text(llm, tiny):
    options = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    speculation = {"model": str(tiny[0]), "num_speculative_tokens": 3}
    with aquaserve.LLM(tiny[0], kv_cache="exact", kv_cache_memory_bytes="16M", speculative_config=speculation) as other:
        (got,), (want,) = (one.generate("Hello", **options) for one in (other, llm))
        assert other._frontend.engine.stats.speculation.drafts
    assert (got.text, got.completion_tokens, got.logprobs["tokens"]) == (want.text, 60, want.logprobs["tokens"])
