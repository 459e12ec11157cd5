"""Runs made-up requests before any user's, so that none waits for a kernel to compile, and captures decode graphs."""

import logging
from dataclasses import replace

import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.backend import SupportsGraphs
from aquaserve.kv_cache.layout import CacheLayout, PageAddress
from aquaserve.scheduler.kv_cache_manager import KVCacheManager
from aquaserve.scheduler.scheduler import Scheduler
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker.graphs import DecodeGraphs, longest_decode, trial
from aquaserve.worker.model_runner import ModelRunner
from aquaserve.worker.request import Request, SamplingParams

log = logging.getLogger("aquaserve")


@torch.no_grad()
def warm_up(runner: ModelRunner, seqs: int, enforce_eager: bool) -> str | None:
    """Takes each path through the kernels once. If the back end has graphs, returns how decode steps will run."""
    layout, ops = runner.cache.layout, runner.decoder.ops
    with runner.decoder.uncounted(), ops.exclusive():
        slow = layout.page.copy and layout.hot_length < layout.max_length
        for limits in (layout, replace(layout, hot_length=0)) if slow else (layout,):
            _rehearse(runner, limits, [_long_request(runner, layout.max_length)])
        for group, blocks in enumerate(layout.groups if layout.page.copy and layout.hot_pages else ()):
            record, copy = tuple(range(blocks.record)), tuple(range(blocks.record, blocks.running))
            runner.cache.rebuild([PageAddress(group, 0, record, (), copy)])  # any bytes are a record
        if not isinstance(ops, SupportsGraphs):
            return None
        return "launched eagerly" if enforce_eager else _capture(runner, ops, seqs)


def _rehearse(runner: ModelRunner, layout: CacheLayout, requests: list[Request]) -> None:
    """Runs requests on a scheduler of their own, so that they leave no trace."""
    scheduler = Scheduler(KVCacheManager(layout), len(runner.ids), len(requests))
    for request in requests:
        scheduler.add(Sequence(request, frozenset()))
    while scheduler.has_work:
        step = runner.launch(plan := scheduler.schedule({}))
        scheduler.mark_launched(plan)
        scheduler.update(plan, step.results())


def _long_request(runner: ModelRunner, longest: int) -> Request:
    """A request whose decode fills a page, and then has enough of them for attention to be split."""
    prompt = tuple(i % runner.decoder.spec.vocab for i in range(max(1, min(5 * PAGE - 1, longest - 3))))
    return Request(0, prompt, SamplingParams(min(3, longest - len(prompt)), top_p=0.9, ignore_eos=True))


def _capture(runner: ModelRunner, ops: SupportsGraphs, seqs: int) -> str:
    """Captures decode steps and holds them to eager ones. Returns what to tell the operator."""
    layout = runner.cache.layout
    if not (longest := longest_decode(layout)):
        return "launched eagerly, since they attend to records"
    try:
        runner.graphs = graphs = DecodeGraphs(ops, runner.forward, runner.cache, seqs)
        graphs.checking = True
        _rehearse(runner, layout, [_long_request(runner, longest)])
        _rehearse(runner, layout, trial(graphs.sizes, runner.decoder.spec.vocab, longest))
        graphs.checking = False
    except Exception as error:
        runner.graphs = None
        log.warning(
            "CUDA graphs failed their check, so steps are launched eagerly, which is slower for small batches. "
            "Please report it. --enforce-eager skips the attempt.",
            exc_info=True,
        )
        return f"launched eagerly, since CUDA graphs failed their check ({type(error).__name__})"
    return f"{len(graphs.sizes)} CUDA graphs, for batches of up to {graphs.sizes[-1]}"
