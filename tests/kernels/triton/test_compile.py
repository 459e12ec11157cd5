from functools import cache, partial

import pytest

from tests.kernels.triton.ahead_of_time import (
    compile_for,
    in_bf16,
    in_fp16,
    in_fp32,
    quantized,
    uncovered,
    with_wide_heads,
)
from tests.kernels.triton.worker import Worker

# The most that one program may have. sm_80 has more, but sm_86 and sm_89 are given the same code.
SHARED_KIB = {80: 99, 90: 227}
MOST_SPILLED = 16  # bytes a thread. Triton 3.9 spills none, and 3.6 spills 8 in one kernel.
MOST_SET_ASIDE, MOST_FOR_A_CHUNK = 320, 768
PRODUCTS = {"_attend", "_advance", "_subtract", "_analyse", "_grouped_linear", "_attend_hot", "_encode_hot"}
PRODUCTS |= {"_unpack_pages", "_scan_states"}
FEW_ROWS = {"_scan_hot", "_scan_exact", "_finish_decode", "_few_rows"}  # too few for sm_90's asynchronous products
ONE_PASS = {"_encode_hot", "_unpack_pages", "_finish_decode"}


def spills(kernel):
    if kernel.kernel == "_attend_hot":  # its prefill tile sets registers aside while the loop runs
        return kernel.looped["LDL"] or kernel.looped["STL"] or kernel.spilled > MOST_SET_ASIDE
    if kernel.kernel == "_scan_states" and "mma" in kernel.ptx:  # the delta rule's chunks
        return kernel.spilled > MOST_FOR_A_CHUNK
    return kernel.spilled > MOST_SPILLED


@pytest.fixture(scope="module")
def compiler():
    with Worker("meta", interpret=False) as worker:
        yield worker


@pytest.fixture(scope="module")
def build(compiler):
    return cache(partial(compiler, compile_for))


CARDS = [pytest.param(80, marks=pytest.mark.long), 90]


@pytest.fixture(scope="module", params=CARDS, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture
def kernels(build, capability):
    return build(in_bf16, capability)


def test_every_kernel_in_the_package_is_compiled(compiler, build, kernels):
    launched = frozenset(k.kernel for k in kernels + build(quantized, 90))
    assert compiler(uncovered, launched) == []
    assert compiler(uncovered, launched - {"_gate"}) == ["_gate"]


def test_every_kernel_fits_in_shared_memory(kernels, capability):
    assert [(k.kernel, k.shared) for k in kernels if k.shared > SHARED_KIB[capability] << 10] == []


def test_no_kernel_spills_registers(kernels):
    assert [(k.kernel, k.spilled) for k in kernels if spills(k)] == []


def test_matrix_products_use_tensor_cores_and_load_ahead(kernels):
    assert {k.kernel for k in kernels if "mma.sync" in k.ptx or "wgmma.mma" in k.ptx} == PRODUCTS | FEW_ROWS
    unstaged = {k.kernel for k in kernels if "mma" in k.ptx and "cp.async.cg" not in k.ptx}
    assert unstaged == ONE_PASS | {"_few_rows", "_scan_states"}  # Slices load ahead into registers


def test_a_decode_unpacks_hot_codes_in_registers(kernels):
    """Each thread has 256 codes of a page. Through shared memory they would take about a store each."""
    (decode,) = (k for k in kernels if k.kernel == "_scan_hot")
    assert decode.looped["HMMA"] and decode.looped["STS"] <= 16


def test_products_overlap_on_sm_90(build):
    kernels = build(in_bf16, 90)
    assert {k.kernel for k in kernels if "wgmma.mma_async" in k.ptx} == PRODUCTS
    assert [k.kernel for k in kernels if k.serialized] == []


def test_each_program_of_a_dependent_launch_can_await_the_kernel_before_it(kernels, capability):
    dependent = {k.kernel for k in kernels if "griddepcontrol.launch_dependents" in k.ptx}
    assert dependent == {k.kernel for k in kernels if "griddepcontrol.wait" in k.ptx}
    assert dependent == (FEW_ROWS if capability >= 90 else set())


@pytest.mark.long
def test_heads_of_256_with_a_window_and_a_cap_fit_the_smallest_gpu(build):
    """The two kernels that turn a whole page at once spill. They have no loop, and run once for a page."""
    kernels = build(with_wide_heads, 80)
    assert [k.kernel for k in kernels if k.shared > SHARED_KIB[80] << 10] == []
    assert {k.kernel for k in kernels if spills(k)} <= {"_encode_hot", "_unpack_pages"}


@pytest.mark.parametrize("card", CARDS)
def test_quantized_products_fit_and_only_a_gpu_that_has_fp8_is_given_it(build, card):
    kernels = build(quantized, card)
    assert [(k.kernel, k.spilled) for k in kernels if k.shared > SHARED_KIB[card] << 10 or spills(k)] == []
    assert any("e4m3" in k.ptx for k in kernels) == (card >= 89)


def test_weights_reach_the_tensor_cores_without_leaving_registers(build):
    """They would pass between threads if Triton laid its operands out otherwise than `fragments` takes it to."""
    kernels = build(in_bf16, 90) + build(quantized, 90)
    loops = [k.looped for k in kernels if k.kernel in ("_few_rows", "_grouped_linear") and "cp.async" not in k.ptx]
    assert len(loops) >= 10
    assert [loop for loop in loops if not loop["HMMA"] or loop["STS"] or loop["SHFL"]] == []


@pytest.mark.long
def test_odd_shapes_compile_in_fp16(build):
    kernels = build(in_fp16, 90)
    assert {k.kernel for k in kernels} >= PRODUCTS - {"_scan_states"}
    assert [k.kernel for k in kernels if k.shared > SHARED_KIB[90] << 10 or spills(k) or k.serialized] == []


@pytest.mark.long
def test_fp32_fits_the_smallest_gpu_and_never_uses_tf32(build):
    kernels = build(in_fp32, 80)
    assert {k.kernel for k in kernels} >= PRODUCTS - {"_unpack_pages", "_scan_states"} | FEW_ROWS
    assert [k.kernel for k in kernels if k.shared > SHARED_KIB[80] << 10 or ".tf32" in k.ptx] == []
