"""One stream's decode speed for each kind of layer, as a share of the memory bandwidth, and what a request holds.

    python benchmarks/kinds.py [--only NAME]

The models have random weights and published shapes. The larger ones are cut down to fewer layers or experts.
"""

import argparse
from statistics import median
from typing import Any

import torch
from decode import OUTPUTS, bandwidth, bytes_per_token
from transformers import AutoConfig, AutoModelForCausalLM
from workload import prompt, timed, verdict

from aquaserve.config.settings import EngineConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.choose import choose_backend
from aquaserve.models.decoder import Decoder
from aquaserve.models.families.registry import make_spec
from aquaserve.models.loading.model import Model
from aquaserve.worker.request import Request, SamplingParams

TARGET = 0.7
CONTEXTS = (1024, 2048, 4096)


def shape(hidden: int, ffn: int, layers: int, queries: int, kv: int, size: int, **fields: Any) -> dict[str, Any]:
    heads = {"num_attention_heads": queries, "num_key_value_heads": kv, "head_dim": size}
    return {"hidden_size": hidden, "intermediate_size": ffn, "num_hidden_layers": layers, **heads, **fields}


MAMBA = {"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128, "num_local_experts": 0, "vocab_size": 100352}
MAMBA |= {"shared_intermediate_size": 2048, "layer_types": (["mamba"] * 7 + ["attention"]) * 4}
KINDS = {
    "windows: gemma-3-270m": ("gemma3_text", shape(640, 2048, 18, 4, 1, 256, sliding_window=512)),
    "soft caps: gemma-2-2b, 4 layers": ("gemma2", shape(2304, 9216, 4, 8, 4, 256, vocab_size=32000)),
    "learned sinks: gpt-oss, 2 layers of 8 experts": (
        "gpt_oss",
        shape(2880, 2880, 2, 64, 8, 64, num_local_experts=8, vocab_size=32000),
    ),
    "delta rule: Qwen3.5-0.8B": ("qwen3_5_text", shape(1024, 3584, 24, 8, 2, 256, linear_num_value_heads=16)),
    "Mamba-2: granite-4.0-h-350m": ("granitemoehybrid", shape(768, 2048, 32, 12, 4, 64, **MAMBA)),
}


def random_engine(family: str, fields: dict[str, Any]) -> Engine:
    config = AutoConfig.for_model(family, tie_word_embeddings=True, max_position_embeddings=131072, **fields)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    noise = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
    del shapes["lm_head.weight"]
    tensors = {
        name: noise.repeat(1 + one.numel() // len(noise))[: one.numel()].view_as(one) for name, one in shapes.items()
    }
    decoder = Decoder(make_spec(config, torch.bfloat16), tensors, choose_backend())
    return Engine(Model(decoder, frozenset()), EngineConfig(kv_cache_memory_bytes=2**30, enable_prefix_caching=False))


def held_bytes(engine: Engine, context: int) -> list[int]:
    """What a request holds in its layers with a window, and in the others, as it decodes at this context."""
    layout, found = engine.scheduler.cache.layout, [0, 0]
    for output in engine.run([Request(0, tuple(prompt(context)), SamplingParams(3, ignore_eos=True))]):
        if not output.finish:
            groups = zip(engine.scheduler.running[0].held, layout.groups, layout.windows, strict=True)
            found = [0, 0]
            for held, blocks, window in groups:
                found[not window] += (len(held.pages) - held.first) * blocks.kept * layout.block_bytes
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the kinds whose names contain this")
    parser.add_argument("--context", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    reached, most = {}, 0.0
    for name in (name for name in KINDS if args.only in name):
        engine = random_engine(*KINDS[name])
        runs = [timed(engine, prompt(args.context), OUTPUTS) for _ in range(args.rounds)]
        rate, read = median(run.decode_rate for run in runs), bytes_per_token(engine.decoder, args.context)
        reached[name], most = rate * read, max(most, bandwidth(engine.decoder.ops))
        print(f"{name}: {rate:.1f} tokens/s, {read / 1e6:.0f} MB a token")
        for context in CONTEXTS if name.startswith("windows") else ():
            windowed, full = (size / 2**20 for size in held_bytes(engine, context))
            print(f"  At {context:,} tokens it holds {windowed:.1f} MiB in windowed layers, and {full:.1f} in the rest")
    print(f"Shares of the best bandwidth that any of these runs saw, {most / 1e9:.1f} GB/s:")
    for name, speed in reached.items():
        verdict(name, speed / most, TARGET)


if __name__ == "__main__":
    main()
