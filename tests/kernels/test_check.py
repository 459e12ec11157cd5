"""The checks must be able to fail: each of these back ends has one small fault."""

import math
from dataclasses import replace

import pytest
import torch

from aquaserve.kernels.check.suite import kernel_checks
from aquaserve.kernels.layout import Heads, Selector
from aquaserve.kernels.reference.backend import ReferenceBackend

HEADS, SELECTOR = Heads(2, 1, 64, 0.125, torch.float32), Selector(8, 2, by_norm=True, renormalize=True)


def results(backend):
    backend.asynchronous = True  # so that it is asked for all that a GPU is
    checks = kernel_checks(backend, HEADS, SELECTOR)
    return [result for check in checks.values() for result in check()]


def test_a_sound_back_end_passes_every_check():
    assert [result for result in results(ReferenceBackend(torch.device("cpu"))) if not result.passed] == []


def test_a_model_is_checked_only_on_the_kernels_that_it_uses():
    backend = ReferenceBackend(torch.device("cpu"))
    assert list(kernel_checks(backend, HEADS, sealed=False)) == ["dense layers", "exact pages", "sampling"]
    assert list(kernel_checks(backend, HEADS, SELECTOR))[2:-1] == ["records", "hot copies", "experts"]


def spoil_result(result, *args):
    result.mul_(1.001)


@pytest.mark.parametrize(
    ("kernel", "spoil"),
    [
        *[(name, spoil_result) for name in ("embed", "rms_norm", "linear", "grouped_linear", "combine")],
        ("adjust_logits", spoil_result),
        ("attend_decodes", lambda _, *args: args[7][-1].mul_(1.01)),
        ("attend_decodes", lambda _, qkv, rope, pages, *rest: pages.arena[pages.table[0, 0], :4].zero_()),
        ("encode_hot_layers", lambda _, hot, *rest: hot.arena[hot.table[1, 1], 128].add_(1)),
        ("copy_blocks", lambda _, arena, work: arena[work.rows()[0].target, 9].add_(1)),
        ("combine", lambda out, x, choice, residual, *_: out.mul_(1.001 if residual is None else 1)),
        ("sample", lambda tokens, *_: tokens.clamp_(min=0)),
        ("select", lambda choice, *_: choice.shares.mul_(1.001)),
        ("dispatch", lambda _, choice, load: load.add_(1)),
        ("rotate_and_store", lambda _, *args: args[-1].mul_(1.001)),
        ("rotate_and_store", lambda _, qkv, rope, pages, *rest: pages.arena[pages.table[0, 0], 0].add_(1)),
        ("attend_exact", lambda _, *args: args[-1].lse.add_(0.001)),
        ("attend_records", lambda _, *args: args[-1].out.mul_(1.001)),
        ("attend_hot", lambda _, *args: args[-1].out.mul_(1.01)),
        ("encode_hot", lambda _, hot, *rest: hot.arena[:, 1000:1050].index_fill_(0, hot.table[:, 1].long(), 0)),
        ("expand", lambda _, *args: args[-1].arena[0, :64].zero_()),
        ("rebuild", lambda _, records, *rest: records.scratch.mul_(1.05)),
        ("encode", lambda _, records, *rest: records.scratch.mul_(1.05)),
    ],
)
def test_a_faulty_kernel_is_named(kernel, spoil):
    backend = ReferenceBackend(torch.device("cpu"))
    sound = getattr(backend, kernel)

    def faulty(*args):
        result = sound(*args)
        spoil(result, *args)
        return result

    setattr(backend, kernel, faulty)
    assert any(result.kernel.startswith(kernel) and not result.passed for result in results(backend))


def test_a_hot_copy_that_clips_a_lopsided_token_is_named():
    backend = ReferenceBackend(torch.device("cpu"))
    sound = backend.pack_hot_code
    backend.pack_hot_code = lambda code: replace(sound(code), reach=math.inf)
    failed = [result.kernel for result in results(backend) if not result.passed]
    assert failed == ["encode_hot: a lopsided token"]
