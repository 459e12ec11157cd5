"""The Triton back end's launches, on a pretend GPU that holds no values."""

import json
import random
import subprocess
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import CACHE_MODES, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.cpu.shared_sum import SharedSum
from aquaserve.kernels.layout import Heads
from aquaserve.kernels.transfer import upload
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import Model, backend_of, load_model
from aquaserve.parallel.leader import Leader
from aquaserve.parallel.peers import Peers
from aquaserve.system.cache_folder import cache_folder
from aquaserve.worker.request import Request, SamplingParams
from benchmarks.random_model import Shape, random_bundle, random_tensors, write_config
from tests.rehearsal.process import Rehearsal, faults

pytest.importorskip("triton")

SHAPE = Shape(Heads(4, 2, 64, 0.125, torch.bfloat16), 384, 1000, 2, 64 * PAGE)


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    with Rehearsal(tmp_path_factory.mktemp("cache"), hollow=True) as rehearsal:
        yield rehearsal


def random_decoder(shape, folder, ops):
    return Decoder(read_spec(folder), random_tensors(shape, "cuda"), ops)


def start(folder, shape=SHAPE, peers=None, **settings):
    write_config(shape, folder)
    peers = peers or Peers()
    model = Model(peers.make(random_decoder, shape, folder, peers.make(backend_of, "auto", peers)), frozenset())
    config = EngineConfig(
        **{"kv_cache_memory_bytes": 2**27, "max_num_seqs": 8, "max_num_batched_tokens": 2048} | settings
    )
    return Engine(model, config, random_bundle(shape), warm=True)


def serve(gpu, engine, lengths=(5, PAGE - 3, 300, 56 * PAGE)):
    params = SamplingParams(6, top_p=0.9, presence_penalty=0.5, logprobs=1, ignore_eos=True)
    with gpu.counting() as tally:
        for id, length in enumerate(lengths):
            prompt = tuple(random.Random(id).choices(range(1000), k=length))
            assert [output.finish for output in engine.run([Request(id, prompt, params)])][-1] == "length"
    return tally


def started_and_served(gpu, folder, mode):
    gpu._pinned_sizes.clear()  # or what an earlier test pinned would serve this one
    tally = serve(gpu, engine := start(folder, kv_cache=mode))
    return engine.info.summary[-1], tally.launches, list(tally.blocking_copies), list(tally.pinned)


@pytest.mark.parametrize("mode", CACHE_MODES)
def test_once_started_no_mode_blocks_or_pins_memory_and_long_prompts_reach_torchs_attention(rehearse, tmp_path, mode):
    steps, launches, blocked, pinned = rehearse.clean(started_and_served, tmp_path, mode)
    assert (blocked, pinned) == ([], [])
    assert ("CUDA graphs" in steps) == bool(launches["graph"]) == (mode != "aqua")
    assert launches["_scaled_dot_product_cudnn_attention"] == launches["_absorb"] > 0


def by_several_workers(gpu, folder):
    """Its long replies fill pages, whose records are encoded beside the steps."""
    with closing(Leader(2, SharedSum, on_gpu=True)) as peers:
        engine = start(folder, peers=peers, kv_cache_memory_bytes=None, kv_host_memory_bytes=2**24)
        tally = serve(gpu, engine)
        engine.runner.peers.run(engine.runner.cache.settle)
        found = engine.info.summary[-1], list(tally.blocking_copies), engine.runner.cache.layout.held_pages
        return *found, tally.launches, peers.ask(faults)


def test_two_workers_capture_their_sums_in_graphs_and_never_block(rehearse, tmp_path):
    steps, blocked, held, launches, everyones_faults = rehearse.clean(by_several_workers, tmp_path)
    assert "CUDA graphs, for" in steps and held and (blocked, everyones_faults) == ([], [[], []])
    assert launches["graph"] and launches["alltoall_base"]


def launches_of_a_layer(gpu, folder):
    """In the graph of one decode, and in that of the most."""
    found = []
    for layers in (2, 3):
        graphs = start(folder, replace(SHAPE, layers=layers), max_num_seqs=24).runner.graphs
        first = -len(graphs._replays) - graphs._cache.layout.encoding_batch
        captured = dict(zip(graphs._replays, gpu.graphs[first:], strict=False))
        found.append([captured[rows, False] for rows in (1, 24)])
    return [deep - shallow for shallow, deep in zip(*found, strict=True)]


def test_a_decodes_layer_is_six_kernels_and_nine_in_a_large_batch(rehearse, tmp_path):
    attention, cublas = Counter(_scan_hot=1, _finish_decode=1), Counter(_rms_norm=2, linear=2, addmm_=2, _gate=1)
    assert rehearse.clean(launches_of_a_layer, tmp_path) == [attention + Counter(_few_rows=4), attention + cublas]


def tuned_thrice(gpu, folder):
    """How many candidates each start timed: the first, the next, and one whose file was damaged. The last wins."""
    from aquaserve.kernels.triton import grouped, tuning

    timed, seconds, config = [], count(0, -1), EngineConfig(kv_cache_memory_bytes=2**24, max_num_seqs=1)
    for damaged in (False, False, True):
        for file in cache_folder().glob("tiles/*") if damaged else ():
            file.write_text("[1")
        with (
            mock.patch.object(tuning, "seconds_on_device", side_effect=lambda step: next(seconds)) as timing,
            mock.patch.object(grouped, "grouped_linear", wraps=grouped.grouped_linear) as launch,
        ):
            Engine(load_model(ModelConfig(folder)), config, warm=True)
        timed.append(timing.call_count)
    tile, _, matrix, *_ = launch.call_args.args  # of a decode
    return timed, gpu.graphs[-1], tile == grouped.candidates(grouped.LOADS[0], matrix)[-1]


def test_tiles_are_tuned_at_the_first_start_alone_and_then_used(rehearse, make_model):
    folder, _ = make_model("mixtral", torch.bfloat16, intermediate_size=128)
    (first, second, third), one_decode, experts_tuned = rehearse.clean(tuned_thrice, folder)
    assert first == third > second == 0
    assert experts_tuned and (one_decode["_few_rows"], one_decode["linear"]) == (0, 4)


def with_a_fault(gpu, folder, fault):
    engine = start(folder, kv_cache="exact", enforce_eager=True)
    ops, group = engine.decoder.ops, engine.runner.cache.groups[0]
    if fault == "host tensor":
        group.ropes[0] = group.ropes[0].cpu()
    elif fault == "upload in a graph":
        ops.capture([lambda: upload(engine.runner.ids, [1])], None)
    elif fault == "grid":
        ops.adjust_logits(
            torch.empty(2**16, 1, device="cuda"), mock.Mock(data=engine.runner.ids), *[engine.runner.ids] * 2
        )
    elif fault == "synchronize":
        group.finish = torch.cuda.synchronize
    elif fault == "pin":
        group.finish = lambda: torch.empty(1 << 29, pin_memory=True)
    elif fault == "launch":
        group.finish = engine.runner.ids.neg
    tally = serve(gpu, engine, [5])
    return list(tally.blocking_copies), list(tally.pinned), tally.launches["neg"]


@pytest.mark.parametrize(
    ("fault", "refusal", "counted"),
    [
        ("host tensor", "a host tensor in _rotate_and_store", [0, 0, 0]),
        ("upload in a graph", "a graph reaches the host", [0, 0, 0]),
        ("grid", "a grid too large for _adjust", [0, 0, 0]),
        ("synchronize", "", [1, 0, 0]),
        ("pin", "", [0, 1, 0]),
        ("launch", "", [0, 0, 6]),
    ],
)
def test_a_planted_fault_is_caught(rehearse, tmp_path, fault, refusal, counted):
    (blocked, pinned, launches), faults = rehearse(with_a_fault, tmp_path, fault)
    assert [len(blocked), len(pinned), launches] == counted
    assert faults[0].startswith(refusal) if refusal else not faults


@pytest.mark.long
def test_a_step_of_an_8b_model_has_at_most_20_launches_and_no_blocking_copy(pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "benchmarks" / "launches.py", "--json"]
    rows = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    assert [(row["batch"], row["step"]) for row in rows] == [
        (b, s) for b in (1, 64, 256) for s in ("plain", "seals", "prompt")
    ]
    assert all(0 < row["launches"] <= 20 and row["blocking_copies"] == 0 for row in rows)
