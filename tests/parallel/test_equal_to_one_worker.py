"""Two and four workers on the CPU, held to one. Each number of workers is started once, and loads many models."""

from contextlib import closing
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch

from aquaserve.calibration.quantization.store import quantized_folder
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.config.speculation import SpeculativeConfig
from aquaserve.engine.engine import Engine
from aquaserve.evaluation.fp8 import simulate_fp8
from aquaserve.kernels.cpu.shared_sum import SharedSum
from aquaserve.kv_cache import budget
from aquaserve.models.layers.early_stopping import EarlyStopping
from aquaserve.models.loading.model import Model, load_model
from aquaserve.moe import AoEConfig, AoEForCausalLM
from aquaserve.parallel.leader import Leader
from aquaserve.system.errors import UserError
from aquaserve.worker.request import Request, SamplingParams
from tests.conftest import TINY
from tests.models.families import MODELS
from tests.models.test_quantized import WIDTHS, WRITERS
from tests.parallel.probes import lagging_decoder, sum_left_half, weight_bytes

IDS = tuple(torch.randint(3, 301, (700,), generator=torch.Generator().manual_seed(0)).tolist())
FOUR_HEADS = {"num_attention_heads": 4}
DIVISIBLE = {  # where a family's tiny model has too few heads
    "phi-3, heads of 96": FOUR_HEADS | {"hidden_size": 384},
    "phi-4-mini": FOUR_HEADS | {"hidden_size": 256},
    **dict.fromkeys(("gemma 3", "qwen3.5"), FOUR_HEADS),
    **{name: {"mamba_n_heads": 4, "hidden_size": 128} for name in ("granite 4 h", "granite 4 h, moe")},
}
ALIKE = {"llama, linear", "llama 3", "qwen2, yarn", "granite 3", "granite 4, no RoPE", "mistral small 3", "ministral"}
KINDS = {
    "dense": "llama, tied, with biases",
    "moe": "granite-moe",
    "windowed": "gpt-oss",
    "recurrent": "qwen3-next",
    "mamba": "granite 4 h",
    "sliced": "olmo 2",
    "quantized": "llama",
}


@pytest.fixture(scope="module", params=[2, 4])
def workers(request):
    with closing(Leader(request.param, SharedSum, on_gpu=False)) as leader:
        yield leader


@pytest.fixture(scope="module")
def folder_of(make_model):
    @cache
    def folder(name, form=None, **more):
        family, fields = MODELS[name]
        fields = fields | DIVISIBLE.get(name, {}) | more
        if form:
            wider = {key: 128 for key in ("moe_intermediate_size", "shared_expert_intermediate_size") if key in fields}
            fields = WIDTHS | fields | wider | {"shard": "1GB"}
        made = make_model(family, **fields)[0]
        return WRITERS[form](made) and made if form else made

    return folder


@pytest.fixture(scope="module")
def calibrated(folder_of, calibrate_tiny):
    @cache
    def files(kind):
        more = {"num_attention_heads": 8, "num_key_value_heads": 8} if kind == "sliced" else {}
        folder = folder_of(KINDS[kind], "gptq" if kind == "quantized" else None, **more)
        with mock.patch("aquaserve.calibration.sizes.WIDEST_WHOLE", 256):
            bundle = calibrate_tiny(folder)
        assert bundle.slices == (4 if kind == "sliced" else 1)
        return folder, bundle

    return files


def engine_of(model, bundle=None, **settings):
    return Engine(
        model, EngineConfig(**{"kv_cache_memory_bytes": 2**26, "max_num_batched_tokens": 300} | settings), bundle
    )


def read(engine, *prompts, new=6):
    """The logits at each position that is computed, with the replies forced to be alike."""
    params = SamplingParams(new, hidden_states=True, allowed_token_ids=frozenset([7]))
    outputs = list(engine.run(Request(id, prompt, params) for id, prompt in enumerate(prompts)))
    states = [
        one for id in range(len(prompts)) for output in outputs if output.id == id for one in output.hidden_states
    ]
    return engine.decoder.logits(torch.cat(states))


def replies(engine, *prompts, new=8):
    """The log-probabilities of every token after each of a reply's, and the tokens that were found cached."""
    params = SamplingParams(new, logprobs=301, allowed_token_ids=frozenset([7]))
    outputs = sorted(engine.run(Request(id, prompt, params) for id, prompt in enumerate(prompts)), key=lambda o: o.id)
    found = torch.tensor([[value for _, value in sorted(output.logprob.top)] for output in outputs])
    return found, sum(output.cached_tokens for output in outputs)


def kl(want, got, share=1.0):
    """The mean over that share of the rows which differ least."""
    want, got = want.double().log_softmax(1), got.double().log_softmax(1)
    return float((want.exp() * (want - got)).sum(1).sort().values[: round(share * len(want))].mean())


def worst_row(workers, config):
    got, want = (read(engine_of(load_model(config, peers)), IDS[:170], IDS[300:305]) for peers in (workers, None))
    return float(((got - want).norm(dim=1) / want.norm(dim=1)).max())


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ALIKE])
def test_every_family_gives_one_workers_logits(workers, folder_of, name):
    assert worst_row(workers, ModelConfig(folder_of(name))) < 1e-4


@pytest.mark.parametrize("name", ["mixtral", "granite-moe", "gpt-oss", "glm-4.5", "qwen3.5-moe"])
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_whole_experts_give_the_same_logits(workers, folder_of, name, kernels):
    assert worst_row(workers, ModelConfig(folder_of(name), kernels=kernels, enable_expert_parallel=True)) < 1e-4


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("llama", form) for form in ("FP8", "W8A16", "W4A16_ASYM", "NVFP4", "fp8 blocks", "awq", "gptq")),
        *[("mixtral", "gptq"), ("qwen3-moe", "awq"), ("qwen3-next", "gptq, 8 bits"), ("qwen3, heads of 80", "gptq")],
    ],
)
def test_every_format_gives_one_workers_logits(workers, folder_of, name, form):
    """On the reference kernels, since the C++ rounds activations, so that a last bit can become a step.

    A row's scales are rounded to fp16 unless it has only one, as a worker's part of it may.
    """
    assert worst_row(workers, ModelConfig(folder_of(name, form), kernels="reference")) < 2 * 2**-10


@pytest.mark.parametrize("method", ["fp8", "int8"])
def test_weights_are_rounded_at_load_as_by_one_worker(workers, folder_of, method, monkeypatch, tmp_path):
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path))
    folder = quantized_folder(folder_of("granite-moe"), method)
    assert worst_row(workers, ModelConfig(folder, kernels="reference")) < 1e-4


@pytest.mark.parametrize("stops_early", [False, True])
def test_self_selecting_experts_are_chosen_as_by_one_worker(workers, tmp_path, stops_early):
    torch.manual_seed(0)
    model = AoEForCausalLM(
        AoEConfig(**TINY, num_experts=18, num_experts_per_tok=2, d_low=24, d_wide=19)
    ).requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("w_down") and stops_early:
            weight[:, 1:] /= 100
    model.save_pretrained(tmp_path)
    layer = load_model(ModelConfig(tmp_path), workers).decoder.expert_layers()[0]
    assert len(layer.held) < 18 and isinstance(layer.w_down, EarlyStopping) == stops_early
    assert worst_row(workers, ModelConfig(tmp_path)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_every_mode_is_far_closer_to_one_worker_than_to_the_exact_cache(workers, calibrated, kind):
    folder, bundle = calibrated(kind)
    models, prompts = [load_model(ModelConfig(folder), peers) for peers in (workers, None)], (IDS[:510], IDS[300:440])
    exact = read(engine_of(models[1]), *prompts)
    share = 0.98 if models[1].decoder.expert_layers() else 1  # a router's near tie outweighs all the other rows
    for mode, more in (("adaptive", {}), ("adaptive", {"via_records": True}), ("aqua", {}), ("direct", {})):
        got, want = (read(engine_of(model, bundle, kv_cache=mode, **more), *prompts) for model in models)
        assert kl(want, got, share) < 0.25 * kl(exact, want, share), (mode, more)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.long] * (kind not in ("dense", "recurrent"))) for kind in KINDS]
)
def test_one_disk_cache_serves_any_number_of_workers(workers, calibrated, kind, tmp_path):
    folder, bundle = calibrated(kind)
    several, one = (load_model(ModelConfig(folder), peers) for peers in (workers, None))
    exact = replies(engine_of(one), IDS[:650])[0]

    def on_disk(model, name, mode="adaptive"):
        found = replies(engine := engine_of(model, bundle, kv_cache=mode, kv_cache_dir=tmp_path / name), IDS[:650])
        engine.runner.tiers.flush()
        return found

    assert on_disk(one, "by one")[1] == on_disk(several, "by several")[1] == 0
    for mode in ("adaptive", "aqua"):
        want, cached = on_disk(one, "by one", mode)
        assert cached >= 4 * PAGE
        for got, also_cached in (on_disk(several, "by one", mode), on_disk(one, "by several", mode)):
            assert also_cached == cached and kl(want, got) < 0.25 * kl(exact, want), mode


def test_preemption_and_a_context_too_long_to_be_hot(workers, calibrated):
    folder, bundle = calibrated("sliced")
    several, one = (load_model(ModelConfig(folder), peers) for peers in (workers, None))
    roomy = engine_of(several, bundle, max_model_len=len(IDS) + 8).scheduler.cache.layout
    small = replace(roomy, blocks=2 * roomy.reserved + 4 * roomy.page.running, hot_length=4 * PAGE, scratch_pages=6)
    slot = several.decoder.ops.scratch(1, several.decoder.spec.heads.shared(workers.share), "meta").nbytes
    small = replace(small, side_bytes=small.side_bytes + (6 - roomy.scratch_pages) * slot)
    with mock.patch("aquaserve.worker.cache_setup.plan_memory", return_value=small):
        tight = engine_of(several, bundle, max_model_len=len(IDS) + 8)
    prompts = IDS[100:226], IDS[200:326], IDS[:520]
    got, want, exact = (replies(e, *prompts, new=135)[0] for e in (tight, engine_of(one, bundle), engine_of(one)))
    assert tight.stats().preemptions and kl(exact, got) < 2 * kl(exact, want)


def test_records_that_are_encoded_beside_the_steps_as_on_a_gpu_reach_the_disk(workers, calibrated, tmp_path):
    folder, bundle = calibrated("dense")
    one, prompts = load_model(ModelConfig(folder)), [IDS[i : i + PAGE + 70] for i in range(5)]
    with mock.patch.multiple(budget, HELD_SHARE=0.5, MOST_HELD=8):
        lagging = Model(workers.make(lagging_decoder, folder, workers), frozenset())
        writers = {"several": lagging, "one": one}
        writers = {name: engine_of(model, bundle, kv_cache_dir=tmp_path / name) for name, model in writers.items()}
    for engine in writers.values():
        replies(engine, *prompts)
        engine.step()
        engine.runner.tiers.flush()
    (got, cached), (want, _) = (
        replies(engine_of(one, bundle, kv_cache_dir=tmp_path / name), *prompts) for name in writers
    )
    assert lagging.decoder.ops.batches and cached == 5 * PAGE
    assert kl(want, got) < 0.25 * kl(replies(engine_of(one), *prompts)[0], want)


@pytest.mark.parametrize("by_model", [False, True])
def test_drafts_change_no_greedy_token(workers, folder_of, by_model):
    folder, prompt = folder_of("llama"), IDS[:20] * 3
    speculation = SpeculativeConfig(3, range(1, 3), folder=folder if by_model else None)
    engines = engine_of(load_model(ModelConfig(folder), workers), speculative_config=speculation)
    engines = engines, engine_of(load_model(ModelConfig(folder)))
    got, want = (
        [o.token for o in e.run([Request(0, prompt, SamplingParams(40, 0, ignore_eos=True))])] for e in engines
    )
    assert got == want and engines[0].stats().speculation.drafts


def test_evals_fp8_cache_rounds_every_workers_heads(workers, folder_of):
    engines = [engine_of(load_model(ModelConfig(folder_of("llama")), peers)) for peers in (workers, None)]
    exact = read(engines[1], IDS[:100])
    for engine in engines:
        engine.runner.peers.run(simulate_fp8, engine.runner)
    got, want = (read(engine, IDS[:100]) for engine in engines)
    assert kl(want, got) < 0.05 * kl(exact, want)


def test_each_worker_holds_little_more_than_its_share_of_the_weights(workers, folder_of):
    config = ModelConfig(folder_of("granite-moe", num_key_value_heads=4, intermediate_size=256))
    whole = weight_bytes(load_model(config).decoder)
    assert max(workers.ask(weight_bytes, load_model(config, workers).decoder)) < 1.2 * whole / workers.workers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_of_any_size_is_the_same_on_each_to_the_last_bit(workers, dtype):
    for columns in (0, 1, 2**15, 50_001, 7):
        workers.run(sum_left_half, workers, columns, dtype)


def test_a_decode_has_two_sums_a_layer_and_four_more_collectives(workers, folder_of):
    engine = engine_of(load_model(ModelConfig(folder_of("llama")), workers))
    engine.add(Request(0, IDS[:5], SamplingParams(3, ignore_eos=True)))
    engine.step()
    workers.calls.clear()
    engine.step()
    assert workers.calls == {"all_reduce": 2 * TINY["num_hidden_layers"] + 1, "broadcast": 2, "all_to_all": 1}


def test_a_refusal_and_a_failed_draw_leave_the_workers_in_step(workers, folder_of):
    model = load_model(ModelConfig(folder_of("llama")), workers)
    with pytest.raises(UserError, match="--kv-cache-memory-bytes asks for"):
        engine_of(model, kv_cache_memory_bytes=2**50)
    engine = engine_of(model)
    engine.add(Request(0, IDS[:5], SamplingParams()))
    with mock.patch.object(engine.runner.sampler, "sample", side_effect=ValueError):
        assert [output.finish for output in engine.step()] == ["error"]
    assert len(read(engine, IDS[:5], new=1)) == 5
