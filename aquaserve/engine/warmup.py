"""Runs made-up requests before any user's, so that none waits for a kernel to compile, and captures graphs."""

import logging
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.config.settings import USUAL_LOGPROBS
from aquaserve.kernels.backend import SupportsGraphs
from aquaserve.kernels.transfer import reserve_pinned
from aquaserve.kv_cache.layout import CacheLayout, PageAddress
from aquaserve.scheduler.kv_cache_manager import KVCacheManager
from aquaserve.scheduler.scheduler import Scheduler
from aquaserve.scheduler.sequence import Sequence
from aquaserve.system.errors import UserError
from aquaserve.worker.graphs import GraphMismatch, StepGraphs
from aquaserve.worker.model_runner import ModelRunner
from aquaserve.worker.request import Request, SamplingParams

log = logging.getLogger("aquaserve")

LONG_PROMPT = 12 * PAGE - 1  # its decode fills a page, and it is too long for a graph


@torch.no_grad()
def warm_up(runner: ModelRunner, seqs: int, enforce_eager: bool) -> str | None:
    """Takes each path through the kernels once. If the back end has graphs, returns how steps will run."""
    layout, ops, peers = runner.cache.layout, runner.decoder.ops, runner.peers
    if ops.device.type == "cuda":
        tables = 4 * seqs * pages_for(layout.max_length) * (layout.page.hot or layout.page.exact)
        tables += 4 * 3 * seqs * layout.state
        inputs = tables + 16 * len(runner.ids)  # each row's token and source, and as much again for work lists
        peers.ask(reserve_pinned, max(inputs, seqs * runner.decoder.spec.vocab // 8))  # the latter for grammars' masks
    with runner.decoder.uncounted(), ops.exclusive():
        slow = layout.page.copy and layout.hot_length < layout.max_length
        for limits in (layout, replace(layout, hot_length=0)) if slow else (layout,):
            _rehearse(runner, limits, [_request(runner, 0, LONG_PROMPT, layout.max_length)])
        forms = (True, False) if slow else (bool(layout.page.hot),)
        for heads, hot in product({group.heads for group in runner.cache.groups}, forms):
            peers.ask(partial(ops.warm_attention, heads, len(runner.ids), layout.max_length, hot=hot))
        for group, blocks in enumerate(layout.groups if layout.page.copy and layout.hot_pages else ()):
            record, copy = tuple(range(blocks.record)), tuple(range(blocks.record, blocks.running))
            peers.run(runner.cache.rebuild, [PageAddress(group, 0, record, (), copy)])  # any bytes are a record
        if not isinstance(ops, SupportsGraphs):
            return None
        return "launched eagerly" if enforce_eager else _capture(runner, seqs)


def _rehearse(runner: ModelRunner, layout: CacheLayout, requests: list[Request]) -> None:
    """Runs requests on a scheduler of their own, so that they leave no trace. Raises UserError if one fails."""
    scheduler = Scheduler(KVCacheManager(layout), len(runner.ids), len(requests))
    for request in requests:
        scheduler.add(Sequence(request, frozenset()))
    while scheduler.has_work:
        runner.sample(step := runner.launch(plan := scheduler.schedule({})))
        scheduler.mark_launched(plan)
        if errors := [output.error for output in scheduler.update(plan, step.results()) if output.error]:
            raise UserError(f"A trial request failed at start-up. {errors[0]}")
    runner.launch(scheduler.schedule({}))  # which forgets them


def _request(runner: ModelRunner, id: int, length: int, longest: int, count: int = 3) -> Request:
    """A request with a prompt of about this length, which uses every part of the sampler."""
    prompt = tuple((id + i) % runner.decoder.spec.vocab for i in range(max(1, min(length, longest - count))))
    reported = USUAL_LOGPROBS if length > PAGE else None
    params = SamplingParams(min(count, longest - len(prompt)), top_p=0.9, ignore_eos=True, logprobs=reported)
    return Request(id, prompt, replace(params, presence_penalty=0.1, logit_bias={0: 1}) if id % 2 == 0 else params)


def trial_lengths(sizes: list[int], longest: int) -> list[int]:
    """Outputs that end a step apart, so that their batch passes through each size with the most padding."""
    least = [1] + [size + 1 for size in sizes[:-1]]
    return [min(sum(row < rows for rows in least), longest - 1) for row in range(least[-1])]


def _begin_trial(runner: ModelRunner, seqs: int) -> dict[bool, list[int]]:
    """Captures one worker's steps, and returns their sizes."""
    ops = runner.decoder.ops
    assert isinstance(ops, SupportsGraphs)
    runner.graphs = StepGraphs(ops, runner.forward, runner.cache, len(runner.ids), seqs)
    runner.graphs.checking = True
    return runner.graphs.sizes


def _end_trial(runner: ModelRunner) -> str | None:
    assert runner.graphs
    runner.graphs.checking = False
    return runner.graphs.mismatch


def _drop_graphs(runner: ModelRunner) -> None:
    runner.graphs = None
    runner.cache.drop_graphs()


def _capture(runner: ModelRunner, seqs: int) -> str:
    """Captures steps and holds them to eager ones. Returns what to tell the operator."""
    layout = runner.cache.layout
    if not (longest := layout.hot_length if layout.seals else layout.max_length):
        return "launched eagerly, since they attend to records"
    try:
        sizes = runner.peers.run(_begin_trial, runner, seqs)
        decodes, prompts = sizes[False], sizes[True]
        _rehearse(runner, layout, [_request(runner, 0, LONG_PROMPT, longest)])
        for size in (size for size in prompts if size <= runner.cache.short_tokens):
            # Two short ones, whose attention is not split, so that the eager step rounds as the replay does.
            _rehearse(runner, layout, [_request(runner, id, size // 2, longest, 1) for id in range(min(seqs, 2))])
        counts = trial_lengths(decodes, longest)
        _rehearse(runner, layout, [_request(runner, id, 1, longest, count) for id, count in enumerate(counts)])
        if mismatch := next(filter(None, runner.peers.ask(_end_trial, runner)), None):
            raise GraphMismatch(mismatch)
    except Exception as error:
        log.warning(
            "CUDA graphs failed their check, so steps are launched eagerly, which is slower for small batches. "
            "Please report it. --enforce-eager skips the attempt.",
            exc_info=True,
        )
        runner.peers.run(_drop_graphs, runner)  # several workers can't go on from a failed capture, so this raises
        return f"launched eagerly, since CUDA graphs failed their check ({type(error).__name__})"
    return (
        f"{len(decodes) + len(prompts)} CUDA graphs, for batches of up to {decodes[-1]} "
        f"with up to {runner.cache.short_tokens:,} tokens of prompts"
    )
