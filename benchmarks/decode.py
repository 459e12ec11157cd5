"""One stream's decode speed with the exact cache, beside transformers' `generate` in the same run.

    python benchmarks/decode.py [MODEL]

transformers runs in bf16 and in fp32, with the same threads, and the ratio is to whichever is faster.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from workload import make_parser, prompt, timed, verdict

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.backend import Backend
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.hub import locate

OUTPUTS = 65


def generate_rate(model: PreTrainedModel, ids: list[int]) -> float:
    times = []

    def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    limits = {"min_new_tokens": OUTPUTS, "max_new_tokens": OUTPUTS}
    inputs = torch.tensor([ids], device=model.device)
    model.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, logits_processor=[clock], **limits)
    return (len(times) - 1) / (times[-1] - times[0])


def bytes_per_token(decoder: Decoder, context: int) -> float:
    """The weights that a token reads, as they are packed, and the cache. A recurrent state counts once."""
    spec, total = decoder.spec, 0.0
    for product in decoder.products():
        # With early stopping every expert may read its W_down, and at least K do.
        total += product.matrix.data.nbytes * (spec.selector.active / spec.selector.experts if product.active else 1)
    for group in spec.cache_groups:
        total += group.values_per_token * min(context, group.attention.heads.window or context) * spec.dtype.itemsize
    recurrent = spec.place("exact", None).recurrent
    return total + (recurrent.state_bytes if recurrent else 0)


def bandwidth(ops: Backend) -> float:
    """Bytes a second: the fastest that torch reads 1 GiB, in any of three ways, with the same threads."""
    x = ops.arena(1 << 18, 1 << 12).view(torch.float32).fill_(1)
    times = []
    for read in (x.sum, x.amax, lambda: x.mv(x[0])[0]) * 3:
        start = time.perf_counter()
        read().item()
        times.append(time.perf_counter() - start)
    return x.nbytes / min(times)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder, ids = locate(args.model), prompt(args.context)
    engine = Engine.load(ModelConfig(folder), EngineConfig(kv_cache_memory_bytes=2**28))
    ops = engine.decoder.ops
    print(ops.description)

    runs: dict[str, Callable[[], float]] = {"aquaserve": lambda: timed(engine, ids, OUTPUTS).decode_rate}
    for dtype in ("bfloat16", "float32"):
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(ops.device)
        runs[f"transformers, {dtype}"] = partial(generate_rate, peer, ids)
    found: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(args.rounds):
        for name in list(runs)[:: (-1) ** turn]:
            found[name].append(runs[name]())
    rates = {name: median(values) for name, values in found.items()}

    read, most = bytes_per_token(engine.decoder, args.context), bandwidth(ops)
    print(f"Memory bandwidth: {most / 1e9:.1f} GB/s")
    for name, rate in rates.items():
        print(f"{name:<24}{rate:>7.1f} tokens/s")
    ours = rates.pop("aquaserve")
    print(f"aquaserve reads {read / 1e6:.0f} MB a token, {read * ours / most:.0%} of the bandwidth")
    verdict("Against transformers", ours / max(rates.values()), 2)


if __name__ == "__main__":
    main()
