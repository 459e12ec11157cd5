from dataclasses import replace

import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.cache import CacheCase, check_records, random_codes
from aquaserve.kernels.layout import Heads, LayerCode
from aquaserve.kernels.worklist import EncodeItem, RebuildItem

NARROW = Heads(2, 1, 64, 0.125, torch.float16)
ONE_PAGE = ((PAGE, 1),)


def codes_for(case, change):
    """Random codes, each put through change(code, index)."""
    codes = random_codes(case.layers, case.heads.width, case.group, torch.Generator().manual_seed(0))
    return [LayerCode(c.layer, change(c.keys, 2 * c.layer), change(c.values, 2 * c.layer + 1)) for c in codes]


@pytest.mark.parametrize(
    "case",
    [
        CacheCase(Heads(9, 3, 64, 0.125, torch.float32), layers=3),
        CacheCase(Heads(8, 2, 128, 128**-0.5, torch.bfloat16)),
        CacheCase(Heads(14, 2, 64, 0.125, torch.float16), ((2 * PAGE + 17, 1),), group=2),
    ],
    ids=["192 channels", "256 channels", "HIGGS"],
)
def test_records_match_the_reference(passes, case):
    passes(check_records, case)


def test_one_kernel_can_advance_the_slots_of_both_kinds_of_work():
    first = EncodeItem._fields.index(RebuildItem._fields[0])
    assert EncodeItem._fields[first : first + len(RebuildItem._fields)] == RebuildItem._fields


def test_drift_stays_small_over_30_layers(passes):
    passes(check_records, CacheCase(NARROW, ONE_PAGE, layers=30))


def test_a_prefill_of_several_pages_and_a_long_decode_attend_to_their_records(passes):
    passes(check_records, CacheCase(NARROW, ((9 * PAGE + 2, 1), (4 * PAGE + 120, 2 * PAGE)), layers=1))


@pytest.mark.parametrize("kept", [0, 2, 66])
def test_a_code_may_have_few_components_or_none(passes, kept):
    def truncate(code, index):
        n = kept if index != 1 else len(code.widths)
        return replace(code, analyse=code.analyse[:, :n], synthesize=code.synthesize[:n], widths=code.widths[:n])

    case = CacheCase(replace(NARROW, kv=2), ONE_PAGE)
    passes(check_records, case, codes_for(case, truncate))


@pytest.mark.parametrize("factor", [2.0**-12, 2.0**14.5])
def test_components_may_lie_outside_the_range_of_fp16(passes, factor):
    def rescale(code, index):
        return replace(code, analyse=code.analyse * factor, synthesize=code.synthesize / factor)

    case = CacheCase(NARROW, ONE_PAGE)
    passes(check_records, case, codes_for(case, rescale))
