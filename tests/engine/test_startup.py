from dataclasses import replace

import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.engine.startup import check_kernels
from aquaserve.kernels.cpu.backend import CpuBackend
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from tests.models.families import MODELS


def spoil_second_splits(qkv, rope, pages, decodes, splits, layer, hot, out, _):
    out[[decode.row for decode in decodes.rows() if decode.splits > 1]] = torch.nan


def spoil_long_prompts(q, pages, segments, layer, into):
    into.out[[one.row for one in segments.rows() if one.size > 1 and one.position - one.first > 32 * PAGE]] *= 2


@pytest.mark.parametrize(
    ("kernel", "spoil"), [("attend_decodes", spoil_second_splits), ("attend_exact", spoil_long_prompts)]
)
def test_a_fault_that_only_a_long_context_meets_stops_the_start(tiny, kernel, spoil):
    ops = ReferenceBackend(torch.device("cpu"))
    ops.asynchronous, sound = True, getattr(ops, kernel)
    setattr(ops, kernel, lambda *args: sound(*args) or spoil(*args))
    with pytest.raises(UserError, match=f"wrong results on this device: {kernel}"):
        check_kernels(ops, read_spec(tiny[0]), None)


def test_a_warm_up_that_is_not_finite_stops_the_start(tiny):
    sound, tensors = load_model(ModelConfig(tiny[0])), dict(Checkpoint(tiny[0]))
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * torch.nan
    model = replace(sound, decoder=Decoder(sound.decoder.spec, tensors, sound.decoder.ops))
    with pytest.raises(UserError, match=r"failed at start-up.*not finite"):
        Engine(model, EngineConfig(), warm=True)


@pytest.mark.parametrize(
    "name", ["gpt-oss", "qwen3-next", *(pytest.param(name, marks=pytest.mark.long) for name in ("gemma 2", "glm-4.5"))]
)
def test_the_check_of_the_kernels_takes_each_kind_of_layer_and_sees_a_fault_in_it(make_model, calibrate_tiny, name):
    folder, _ = make_model(MODELS[name][0], **MODELS[name][1])
    spec, bundle, ops = read_spec(folder), calibrate_tiny(folder), CpuBackend(1)
    check_kernels(ops, spec, bundle)
    attend, scan, select = ops.attend_exact, ops.scan, ops.select

    def unlimited(q, pages, *rest):
        attend(q, replace(pages, heads=replace(pages.heads, window=0, softcap=0.0)), *rest)

    ops.attend_exact, ops.select = unlimited, lambda x, selector, bias: select(x, selector)
    ops.scan = lambda x, gates, *rest: scan(x, gates + 0.1, *rest)
    with pytest.raises(UserError, match={"qwen3-next": "scan", "glm-4.5": "select"}.get(name, "attend_exact")):
        check_kernels(ops, spec, None)
