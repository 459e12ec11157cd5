import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels import worklist
from aquaserve.kernels.check.cache import CacheCase, check_exact, check_records
from aquaserve.kernels.check.dense import check_dense
from aquaserve.kernels.check.experts import ExpertCase, check_experts
from aquaserve.kernels.check.hot import MIXED, check_hot
from aquaserve.kernels.check.quantized import QuantizedCase, check_quantized, usual_cases
from aquaserve.kernels.check.recurrent import check_recurrent
from aquaserve.kernels.cpu import _native
from aquaserve.kernels.cpu.backend import INSTRUCTION_SETS, CpuBackend
from aquaserve.kernels.layout import ExactPages, Heads, Recurrence, Selector
from aquaserve.kernels.quantized import Grid, QuantizedWeight
from aquaserve.kernels.reference import exact
from aquaserve.kernels.worklist import Segment, Worklist

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(params=INSTRUCTION_SETS)
def backend(request):
    backend = CpuBackend(2, request.param)
    with backend.exclusive():
        yield backend


def test_the_structs_of_work_lists_have_their_tuples_fields_in_order():
    kinds = [kind for kind in vars(worklist).values() if hasattr(kind, "_fields")]
    kinds = set(kinds) - {worklist.Decode, worklist.Split, worklist.BlockCopy}  # which no C++ kernel takes
    assert {kind.__name__: ", ".join(kind._fields) for kind in kinds} == _native.WORK_ROWS


def failures(results):
    assert results
    return [result for result in results if not result.passed]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 576, 1000), (7, 86, 75), (13, 2, 1), (401, 1538, 49)])
def test_dense_kernels_match_the_reference(backend, dtype, tokens, inputs, outputs):
    assert not failures(check_dense(backend, dtype, tokens, inputs, outputs))


@pytest.mark.parametrize(
    "case",
    [
        CacheCase(Heads(9, 3, 64, 0.125, torch.bfloat16)),
        CacheCase(Heads(7, 1, 128, 0.09, torch.float16), spans=((0, 2 * PAGE + 1), (9 * PAGE, 1), (PAGE - 1, 1))),
        CacheCase(Heads(2, 2, 64, 1.0, torch.float32), spans=((10 * PAGE - 1, 1), (3, PAGE)), group=2),
        CacheCase(Heads(100, 1, 64, 0.125, torch.bfloat16), spans=((9 * PAGE, 1), (PAGE, 3)), layers=1),
        CacheCase(Heads(4, 2, 256, 0.06, torch.bfloat16)),
        CacheCase(Heads(2, 1, 256, 0.1, torch.float32, softcap=2.0), spans=((9 * PAGE, 1), (PAGE, 40))),
        CacheCase(Heads(3, 1, 64, 0.125, torch.float16, window=PAGE), spans=((0, 3 * PAGE), (PAGE + 1, 1))),
        CacheCase(Heads(2, 2, 64, 0.2, torch.float32, 9 * PAGE + 50, 3.0), spans=((12 * PAGE, 1), (9 * PAGE, 190))),
    ],
)
def test_cache_kernels_match_the_reference(backend, case):
    assert not failures(check_exact(backend, case) + check_records(backend, case))
    for widths in (MIXED, (2,), (4,), (8,)):
        assert not failures(check_hot(backend, case, widths))


@pytest.mark.parametrize(
    "shape", [Recurrence(True, 2, 4, 128, 64), Recurrence(False, 1, 5, 16, 32), Recurrence(True, 3, 3, 32, 96)]
)
def test_recurrent_kernels_match_the_reference(backend, shape):
    assert not failures(check_recurrent(backend, shape, torch.bfloat16))


def test_cache_kernels_reach_past_two_gigabytes():
    case = CacheCase(Heads(2, 1, 64, 0.125, torch.bfloat16), skipped_bytes=2**32 + 2**20)
    assert not failures([f for check in (check_exact, check_records, check_hot) for f in check(CpuBackend(2), case)])


@pytest.mark.parametrize(
    "case",
    [
        ExpertCase(Selector(8, 2, by_norm=False, renormalize=True), torch.float32, tokens=1),
        ExpertCase(Selector(128, 8, by_norm=True, renormalize=False), torch.bfloat16, tokens=3),
        ExpertCase(Selector(13, 3, by_norm=True, renormalize=True), torch.float16, scores="tied"),
        ExpertCase(Selector(60, 7, by_norm=False, renormalize=False), torch.bfloat16, scores="tied"),
        ExpertCase(Selector(9, 1, by_norm=True, renormalize=True), torch.bfloat16, 450, 341, scores="crowded"),
        ExpertCase(Selector(20, 4, by_norm=False, renormalize=True, sigmoid=True), torch.bfloat16, biased=True),
        ExpertCase(Selector(20, 4, by_norm=False, renormalize=False, sigmoid=True), torch.float32, biased=True),
    ],
)
def test_expert_kernels_match_the_reference(backend, case):
    assert not failures(check_experts(backend, case))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_storing_rounds_as_torch_does_at_every_magnitude(backend, dtype):
    heads = Heads(1, 1, 64, 1.0, dtype)
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(PAGE, 64, generator=rng) * 2.0 ** torch.randint(-30, 20, (PAGE, 64), generator=rng)
    x[0, :8] = torch.tensor([0.0, torch.inf, -torch.inf, 65504, 65519.9, 65520, 2**-25, 1 + 2**-11])
    pages = ExactPages(heads, torch.zeros(1, heads.slab_bytes, dtype=torch.uint8), torch.zeros(1, 1, dtype=torch.int32))
    still, keys = torch.zeros(1, 64, PAGE), x.nan_to_num()  # RoPE makes NaN of ∞, and the largest fp32 rounds to ∞ too
    still[:, :32] = 1
    work = Worklist(Segment, 1, backend.device).fill([Segment(0, PAGE, 0, 0, 0)])
    backend.rotate_and_store((keys, keys, x), still, pages, work, 0, torch.empty_like(x))
    assert all(torch.equal(stored, x.to(dtype)) for stored in exact.slab(pages, 0, 0, 0))


def test_a_rows_product_does_not_depend_on_its_batch(backend):
    rng = torch.Generator().manual_seed(0)
    matrix, x = backend.pack(torch.randn(70, 300, generator=rng).bfloat16()), torch.randn(250, 300, generator=rng)
    assert torch.equal(backend.linear(x, matrix)[200:201], backend.linear(x[200:201], matrix))


def test_a_recorded_step_replays_on_new_inputs_of_any_length(backend):
    rng = torch.Generator().manual_seed(0)
    table, matrix = (backend.pack(torch.randn(n, 40, generator=rng) / 6) for n in (99, 40))

    def step(ids):
        x = backend.embed(ids, table)
        for _ in range(4):
            x = backend.linear(backend.linear(x, matrix), matrix, x)
        return x

    ids = torch.zeros(30, dtype=torch.int32)
    program = backend.record_step(step, ids)
    for rows in (30, 1, 17):
        ids.copy_(torch.randint(99, (30,), generator=rng))
        assert torch.equal(program(rows), step(ids[:rows]))
    with pytest.raises(ValueError, match="at most 30"):
        program(31)


def awkward_weights():
    """Outputs of very different sizes, each with weights of very different sizes."""
    rng = torch.Generator().manual_seed(0)
    weight = torch.randn(70, 203, generator=rng) * 2.0 ** torch.randint(-40, 40, (70, 1), generator=rng)
    weight[3] = 0
    weight[5, :8] = torch.tensor([0.0, -0.0, 1e-30, -1e-30, 1e-39, 1e-20, -1e-25, 0.0])
    weight[69, 190:] *= 2.0 ** -torch.arange(8, 21)
    return weight.bfloat16()


def test_packed_weights_take_12_bits_and_lose_nothing(backend):
    weight = awkward_weights()
    matrix = backend.pack(weight)
    assert matrix.data.nbytes == 96 * 208 * 12 // 8
    assert 8 < len(matrix.escapes) < 40
    read = backend.embed(torch.arange(70, dtype=torch.int32), matrix)
    assert torch.equal(read[weight.abs() > 1e-38], weight[weight.abs() > 1e-38].float())
    assert not read[weight == 0].any()
    for rows in (1, 7, 203):
        columns = torch.cat([backend.linear(part, matrix) for part in torch.eye(203).split(rows)]).T
        assert ((columns - read).abs() <= read.abs().amax(1, keepdim=True) * 2**-38).all()


@pytest.mark.parametrize("fault", ["pruned", "infinite"])
def test_weights_that_12_bits_do_not_suit_stay_as_they_are(backend, fault):
    weight = awkward_weights()[6:]
    if fault == "pruned":
        weight[:, ::2] = 0
    else:
        weight[63, 0] = torch.inf
    matrix = backend.pack(weight)
    assert matrix.scales is None
    assert torch.equal(backend.embed(torch.arange(64, dtype=torch.int32), matrix), weight.float())
    for rows in (3, 203):
        assert torch.equal(backend.linear(torch.eye(203)[:rows], matrix).T[:63], weight[:63, :rows].float())


@pytest.mark.parametrize(
    "case",
    [
        *usual_cases(experts=5),
        QuantizedCase(Grid.INT4, 32, inputs=576, outputs=500, tokens=(1, 2, 3, 4, 5, 6, 401)),
        QuantizedCase(Grid.INT8, 0, zeros=True, inputs=1538, outputs=49, tokens=(2, 200)),
        QuantizedCase(Grid.INT8, 16, reordered=True, inputs=86, experts=3),
        QuantizedCase(Grid.INT4, 48, zeros=True, inputs=100),
        QuantizedCase(Grid.FP4, 32, outputs=17),
        QuantizedCase(Grid.FP8, 128, inputs=576),
    ],
    ids=lambda case: f"{case.grid.name}-{case.group}-{case.inputs}",
)
def test_quantized_products_match_the_reference(backend, case):
    assert not failures(check_quantized(backend, torch.bfloat16, case))


@pytest.mark.parametrize(("grid", "codes"), [(Grid.INT8, (0, 255)), (Grid.INT4, (0, 15)), (Grid.FP4, (7, 15))])
def test_integer_sums_hold_the_largest_products_and_pass_nan_on(backend, grid, codes):
    rows = torch.tensor(codes, dtype=torch.uint8)[:, None].expand(2, 1024)
    weight = QuantizedWeight(grid, rows, torch.ones(2, 1), 1024, torch.float32)
    x = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [0, 0, 0, 0], [1, 1, 1, 1]]).repeat(1, 256)
    x[4, 700] = torch.nan
    torch.testing.assert_close(backend.linear(x, backend.pack(weight)), x @ weight.dense().T, equal_nan=True)
