import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.cache import random_codes, random_rope
from aquaserve.kernels.check.hot import random_hot_code
from aquaserve.kernels.layout import ExactPages, Heads, HotPages, Records
from aquaserve.kernels.worklist import (
    EncodeItem,
    ExpandItem,
    HotEncodeItem,
    RebuildItem,
    SealedSegment,
    Segment,
    Worklist,
)
from aquaserve.system.errors import UserError
from tests.kernels.triton.worker import Worker

HEADS = Heads(2, 1, 64, 0.125, torch.float16)


def bytes_written_for_no_work(backend):
    def zeros(*shape, dtype):
        return torch.zeros(shape, dtype=dtype, device=backend.device)

    def nothing(kind):
        """An empty list that still holds a row."""
        work = Worklist(kind, 1, backend.device)
        work.data.fill_(1)
        return work

    arena, scratch = zeros(2, 1 << 16, dtype=torch.uint8), backend.scratch(2, HEADS, backend.device).zero_()
    pages = ExactPages(HEADS, arena, zeros(2, 1, dtype=torch.int32))
    records = Records(HEADS, arena, scratch, random_rope(2, HEADS.size).to(backend.device))
    code = backend.pack_code(random_codes(1, HEADS.width, 1, torch.Generator())[0])
    q = zeros(2, 128, dtype=HEADS.dtype) + 1
    into = backend.empty_attention(q, HEADS)
    for x in into:
        x.zero_()
    backend.rotate_and_store((q, q[:, :64], q[:, 64:]), records.rope, pages, nothing(Segment), 0, into.out)
    backend.attend_exact(q, pages, nothing(Segment), 0, into)
    backend.encode(records, nothing(EncodeItem), code, pages, 0)
    backend.rebuild(records, nothing(RebuildItem), code)
    backend.attend_records(q, records, nothing(SealedSegment), code, into)
    backend.expand(records, nothing(ExpandItem), code, pages)
    hot = HotPages(HEADS, arena, zeros(2, 2, dtype=torch.int32))
    basis = backend.pack_hot_code(random_hot_code(HEADS, 0, (4, 4), torch.Generator()))
    backend.encode_hot(hot, nothing(HotEncodeItem), basis, pages, 0)
    backend.attend_hot(q, hot, nothing(SealedSegment), basis, into)
    return sum(int(x.view(torch.uint8).count_nonzero()) for x in (arena, scratch, *into))


def test_an_empty_work_list_does_nothing(run):
    assert run(bytes_written_for_no_work) == 0


def scratch_bytes(backend):
    return backend.scratch(3, HEADS, torch.device("meta")).nbytes


def test_scratch_is_twice_one_layers_keys_and_values_in_fp16(run):
    assert run(scratch_bytes) == 2 * 3 * PAGE * 2 * HEADS.width * 2


def test_a_cpu_without_the_interpreter_is_refused_by_name():
    with Worker("cpu", interpret=False) as run, pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        run(scratch_bytes)
