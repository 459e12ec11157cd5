import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from aquaserve.server.http.limits import MAX_BODY_BYTES
from aquaserve.server.openai.requests import MAX_DETOKENIZED
from aquaserve.tokenizer.tokenizer import Tokenizer
from tests.server.scripted_engine import EOS, INFO
from tests.tokenizer.tiny_tokenizers import TEMPLATE

TEXT = "the naïve 日本語 🙂</s>\n x"
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "café?"}]


@pytest.fixture(scope="module")
def pretrained(folder):
    return AutoTokenizer.from_pretrained(folder)


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


@pytest.mark.parametrize("special", [None, True, False])
def test_a_text_has_the_tokens_that_transformers_gives_it_and_they_give_it_back(server, pretrained, special):
    tokens = pretrained.encode(TEXT, add_special_tokens=special is not False)
    assert post(server, "/tokenize", prompt=TEXT, add_special_tokens=special, return_token_strs=True) == {
        "count": len(tokens),
        "max_model_len": INFO.max_model_len,
        "tokens": tokens,
        "token_strs": pretrained.convert_ids_to_tokens(tokens),
    }
    for part in (tokens, tokens[:9], tokens[9:], []):
        assert post(server, "/detokenize", tokens=part) == {"prompt": pretrained.decode(part)}


def test_a_chat_has_the_tokens_that_answering_it_would_count(server, pretrained):
    for prompted in (False, True):
        found = post(server, "/tokenize", messages=CHAT, add_generation_prompt=prompted)
        assert found["tokens"] == pretrained.apply_chat_template(CHAT, add_generation_prompt=prompted)["input_ids"]
    assert (found["count"], found["token_strs"]) == (server.chat(CHAT).usage.prompt_tokens, None)


def test_a_text_may_be_empty_or_longer_than_the_context(server):
    assert post(server, "/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
    assert post(server, "/tokenize", prompt="~" * INFO.max_model_len)["count"] == INFO.max_model_len + 1


def test_a_remote_tokenizer_finds_the_end_token_and_the_template(server, folder):
    info = server.http.get("/tokenizer_info").json()
    assert post(server, "/tokenize", prompt=info["eos_token"], add_special_tokens=False)["tokens"] == [EOS]
    assert (info["bos_token"], info["pad_token"], info["chat_template"]) == ("<s>", None, TEMPLATE)
    assert str(folder) not in str(info)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": CHAT}, "prompt"),
        ("/tokenize", {"prompt": ["a"]}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/tokenize", {"messages": CHAT, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"messages": CHAT, "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"prompt": "é" * (4 * INFO.max_model_len + 1)}, "prompt"),
        ("/tokenize", {"messages": [{"role": "user", "content": "e" * 8 * INFO.max_model_len}]}, "messages"),
        ("/tokenize", [], None),
        ("/detokenize", {}, "tokens"),
        *(("/detokenize", {"tokens": [5, id]}, "tokens") for id in (-1, INFO.vocab_size, 2**70, 1.5, True, "5", None)),
        ("/detokenize", {"tokens": [5] * (MAX_DETOKENIZED + 1)}, "tokens"),
    ],
)
def test_a_bad_body_gets_a_400_that_names_the_field(server, path, body, param):
    reply = server.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize"])
def test_a_body_past_the_limit_gets_a_413(server, path):
    reply = server.http.post(path, content=b" " * (MAX_BODY_BYTES + 1))
    assert (reply.status_code, reply.json()["error"]["type"]) == (413, "invalid_request_error")


def test_a_slow_text_holds_up_neither_health_nor_generation(server, monkeypatch):
    begun, released, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow(*arguments):
        begun.set()
        assert released.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(Tokenizer, "encode", slow)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(post, server, "/tokenize", prompt="~")
        try:
            assert begun.wait(60)
            assert server.http.get("/health").status_code == 200
            assert server.chat(CHAT).choices[0].finish_reason == "stop"
        finally:
            released.set()
        assert pending.result()["count"] == 2
