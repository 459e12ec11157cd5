"""The engine on captured steps: on a GPU in CUDA graphs, and otherwise in `frozen`'s."""

from unittest import mock

import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.check.cache import random_codes
from aquaserve.kernels.check.hot import random_hot_code
from aquaserve.kernels.check.result import relative_error, rounding_limit
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import Model
from aquaserve.worker.graphs import StepGraphs
from aquaserve.worker.request import Request, SamplingParams
from tests.models.families import DELTA

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}


def load(backend, folder):
    from tests.kernels.triton.frozen import capturing

    return Model(Decoder(read_spec(folder, "float16"), Checkpoint(folder), capturing(backend)), frozenset())


def serve(engine):
    """Three streams in a batch of four, of which one fills its first page, and then fewer. Each token is forced."""
    layer = engine.decoder.expert_layers()[0]
    work = [(PAGE - 1, 4), (2, 3), (1, 2)]
    requests = [
        Request(id, tuple(range(length)), SamplingParams(count, 0, logit_bias={9 + id: 100}, hidden_states=True))
        for id, (length, count) in enumerate(work)
    ]
    layer.load.zero_()
    outputs = sorted(engine.run(requests), key=lambda output: output.id)
    assert not any(output.error for output in outputs)
    return torch.cat([part[-1:] for output in outputs for part in output.hidden_states]), layer.load.tolist()


def replayed_and_eager(backend, folder):
    model, rng = load(backend, folder), torch.Generator().manual_seed(0)
    heads = model.decoder.spec.heads
    hot = (random_hot_code(heads, 0, (8, 4), rng),)
    bundle = Bundle("", "", "", 4, tuple(random_codes(1, heads.width, 1, rng)), hot, ())
    config = EngineConfig(kv_cache_memory_bytes=4 << 20, kv_host_memory_bytes=0, max_model_len=PAGE + 3, max_num_seqs=4)
    engine = Engine(model, config, bundle, overlap=True)
    engine.runner.graphs = StepGraphs(model.decoder.ops, engine.runner.forward, engine.runner.cache, 192, 4)
    engine.runner.cache.arena.fill_(255)
    with mock.patch.object(StepGraphs, "replay", autospec=True, side_effect=StepGraphs.replay) as replay:
        got, load_found = serve(engine)
    want, load_wanted = serve(Engine(model, config, bundle, overlap=False))
    batches = [call.args[1].rows[-1] for call in replay.call_args_list]
    return batches, max(map(relative_error, got, want)), load_found, load_wanted


def test_padded_replays_compute_what_eager_steps_do_and_count_only_real_tokens(run, make_model):
    folder, _ = make_model("mixtral", num_local_experts=3, intermediate_size=32, **SMALL)
    batches, error, load_found, load_wanted = run(replayed_and_eager, folder)
    assert batches == [PAGE + 2, 3, 2, 1]
    assert error <= rounding_limit(torch.float16)
    assert load_found == load_wanted


def start(backend, folder, fault):
    model = load(backend, folder)
    sound = model.decoder.ops.capture

    def capture(steps, rows):
        if not fault:
            return sound(steps, rows)
        if fault == "refuses":
            raise RuntimeError("operation not permitted when stream is capturing")
        return [lambda result=step(): result for step in steps]  # noqa: B008

    config = EngineConfig(
        kv_cache_memory_bytes=1 << 20,
        max_model_len=4,
        max_num_batched_tokens=4,
        max_num_seqs=1 if fault else 2,
        enforce_eager=fault == "unwanted",
    )
    with mock.patch.object(model.decoder.ops, "capture", capture), mock.patch("aquaserve.engine.warmup.log") as log:
        engine = Engine(model, config, warm=True)
    outputs = engine.run([Request(0, (5,), SamplingParams(2))])
    return (
        engine.info.summary[-1],
        log.warning.called,
        bool(engine.runner.graphs),
        [output.finish for output in outputs],
    )


@pytest.mark.parametrize(
    ("fault", "reason"), [("stale", "(GraphMismatch)"), ("refuses", "(RuntimeError)"), ("unwanted", "eagerly")]
)
def test_start_up_serves_eagerly_and_says_so_if_graphs_fail_or_are_not_wanted(run, make_model, fault, reason):
    summary, warned, graphs, finishes = run(start, make_model(**SMALL)[0], fault)
    assert summary.startswith("Decode steps: launched eagerly")
    assert summary.endswith(reason)
    assert (warned, graphs, finishes) == (fault != "unwanted", False, [None, "length"])


def test_start_up_keeps_graphs_that_pass(run, make_model):
    summary = "Decode steps: 3 CUDA graphs, for batches of up to 2 with up to 4 tokens of prompts"
    assert run(start, make_model(**SMALL)[0], None) == (summary, False, True, [None, "length"])


def replayed_hybrid(backend, folder):
    """Greedy tokens from graphs that start-up has checked."""
    config = EngineConfig(kv_cache_memory_bytes=1 << 20, max_model_len=8, max_num_batched_tokens=4, max_num_seqs=2)
    engine = Engine(load(backend, folder), config, warm=True)
    with mock.patch.object(StepGraphs, "replay", autospec=True, side_effect=StepGraphs.replay) as replay:
        outputs = list(engine.run([Request(0, (5, 6, 7), SamplingParams(4, 0, hidden_states=True))]))
    states = torch.cat([part for output in outputs for part in output.hidden_states])
    return replay.call_count, [output.token for output in outputs], engine.decoder.logits(states).float().cpu()


def test_replays_advance_a_recurrent_state_once(run, make_model):
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    sizes = DELTA | SMALL | kinds | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "intermediate_size": 32}
    folder, model = make_model("qwen3_5_text", **sizes)
    replays, tokens, logits = run(replayed_hybrid, folder)
    assert replays == 4
    assert relative_error(logits, model(torch.tensor([[5, 6, 7, *tokens[:-1]]])).logits[0]) < 0.01
