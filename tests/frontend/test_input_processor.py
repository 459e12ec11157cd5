import json
from dataclasses import fields, replace

import pytest

from aquaserve.config.settings import ChatConfig
from aquaserve.frontend.defaults import read_sampling_defaults
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import SamplingParams
from tests.server.replies import inputs_of, prepare
from tests.server.scripted_engine import INFO

INNER = ("grammar", "hidden_states", "reports_progress", "priority")  # no body's, or only a stream's or a policy's
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def plan(folder, tmp_path):
    tokenizer = Tokenizer.load(folder)

    def plan(generation_config=None, **body):
        if generation_config is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation_config))
        return prepare(
            inputs_of(tokenizer, read_sampling_defaults(tmp_path, ChatConfig()), replace(INFO, max_model_len=100)),
            **body,
        )

    return plan


def params_of(plan):
    return [params for _, params in plan.choices]


def test_every_sampling_field_reaches_the_engine(plan):
    plain = {"max_tokens": 9, "temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 5, "min_tokens": 2}
    plain |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": -0.3, "ignore_eos": True}
    plain |= {"cache_salt": "pepper"}
    listed = {"logit_bias": {"7": -100}, "stop_token_ids": [8], "allowed_token_ids": [6], "bad_words": ["X"]}
    (params,) = params_of(plan(prompt="x", logprobs=3, echo=True, **listed, **plain))
    assert params.allowed_token_ids == {6} and [len(bad) for bad in params.bad_sequences] == [2, 1]
    plain |= {"allowed_token_ids": params.allowed_token_ids, "bad_sequences": params.bad_sequences}
    assert params == SamplingParams(
        logit_bias={7: -100}, stop_token_ids=frozenset({8}), logprobs=3, prompt_logprobs=3, **plain
    )
    assert all(getattr(params, field.name) != field.default for field in fields(params) if field.name not in INNER)


def test_the_generation_config_gives_defaults_that_a_request_overrides(plan):
    config = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": None, "eos_token_id": [1, 2]}
    (params,) = params_of(plan(config, prompt="x", temperature=None, top_k=-1))
    assert (params.temperature, params.top_k, params.top_p, params.min_p) == (0.6, 0, 0.95, 0)
    assert params_of(plan(config, prompt="x", temperature=0))[0].temperature == 0


@pytest.mark.parametrize("config", [[], {"top_p": 7}, {"temperature": "warm"}])
def test_a_bad_generation_config_stops_start_up_and_not_each_request(plan, config):
    with pytest.raises(UserError, match=r"generation_config\.json") as caught:
        plan(config, prompt="x")
    assert not isinstance(caught.value, InvalidRequest)


def test_no_prompt_is_tokenized_after_one_that_is_refused(plan, monkeypatch):
    seen, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *args, **named: seen.append(args[1]) or encode(*args, **named))
    with pytest.raises(InvalidRequest, match="maximum context length"):
        plan(prompt=["a", "~" * 101, "b"])
    assert seen == ["a", "~" * 101]


def test_seeded_choices_repeat_and_share_no_seed_with_each_other_or_the_next_seed(plan):
    def seeds(seed):
        return [params.seed for params in params_of(plan(prompt="x", n=50, seed=seed))]

    assert seeds(1) == seeds(1)
    assert seeds(1)[0] == 1
    assert len({*seeds(1), *seeds(2), *seeds(2**64 - 1)}) == 150
    assert seeds(None) == [None] * 50


def test_max_tokens_defaults_to_16_for_a_completion_and_to_the_whole_context_for_a_chat(plan):
    assert [params.max_tokens for params in params_of(plan(prompt=[[5], [5] * 95]))] == [16, 5]
    chat = plan(messages=HELLO)
    assert params_of(chat)[0].max_tokens == 100 - chat.prompt_tokens
    assert params_of(plan(messages=HELLO, max_tokens=3, max_completion_tokens=4))[0].max_tokens == 4


def test_a_prompt_that_fills_the_context_can_be_scored_but_not_continued(plan):
    assert plan(prompt=[5] * 100, max_tokens=0).prompt_tokens == 100
    with pytest.raises(InvalidRequest, match="maximum context length"):
        plan(prompt=[5] * 100)


def test_an_enormous_top_k_acts_as_the_whole_vocabulary(plan):
    assert params_of(plan(prompt="x", top_k=2**63 - 1))[0].top_k == INFO.vocab_size


def test_add_special_tokens_false_leaves_bos_out(plan):
    assert [plan(prompt="x", add_special_tokens=add).prompt_tokens for add in (None, True, False)] == [2, 2, 1]
