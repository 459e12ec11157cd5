import torch

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.model import load_model
from aquaserve.worker.model_runner import LOGIT_ROWS
from aquaserve.worker.request import Request, SamplingParams
from tests.worker.sampling import Drawing, sample


def sequence(**params):
    return Drawing((0,), SamplingParams(temperature=0, **params), {1, 2})


def test_every_eos_stops_a_sequence_and_ignore_eos_and_min_tokens_cover_them_all():
    assert [sequence().append(token) for token in range(4)] == [None, "stop", "stop", None]
    ignoring = sequence(ignore_eos=True, stop_token_ids=frozenset({3}))
    assert [ignoring.append(token) for token in range(4)] == [None, None, None, "stop"]
    early = sequence(min_tokens=1, stop_token_ids=frozenset({3}))
    assert sample(torch.tensor([[0.0, 1, 2, 3]]), [early]) == [0]


def test_a_long_prompt_is_scored_a_few_rows_of_logits_at_a_time(tiny, monkeypatch):
    engine = Engine(load_model(ModelConfig(tiny[0])), EngineConfig(kv_cache_memory_bytes=2**24))
    logits, rows = engine.decoder.logits, []
    monkeypatch.setattr(engine.decoder, "logits", lambda states: rows.append(len(states)) or logits(states))
    (output,) = engine.run([Request(0, (5,) * 400, SamplingParams(max_tokens=0, prompt_logprobs=1))])
    assert (len(output.prompt_logprobs), sum(rows), max(rows)) == (399, 399, LOGIT_ROWS)
