"""Greedy decode speed with `--speculative-config`, beside the same engine without it, and whether the outputs agree.

    python benchmarks/speculation.py [MODEL] [--draft MODEL] [--streams N]

The model rewrites a file with a small edit, where there is much to copy, and answers a question, where there is little.
"""

import colorsys
import inspect
import json
import time
from dataclasses import replace
from statistics import median

from workload import make_parser, verdict

from aquaserve.calibration.bundles import locate_files
from aquaserve.config.settings import Config, EngineConfig, ModelConfig
from aquaserve.config.speculation import speculative_config
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.model import load_model, open_bundle
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import Request, SamplingParams

FILE = "\n".join(map(inspect.getsource, (colorsys.rgb_to_hsv, colorsys.hsv_to_rgb)))
# Each task's question, the start of its answer, and its target.
TASKS = {
    "rewriting a file": (
        f"```python\n{FILE}```\nRename `rangec` to `spread`, and write the whole file again.",
        "```python\ndef rgb_to_hsv(r, g, b):\n",
        1.8,
    ),
    "nothing to copy": ("Explain how vaccines train the immune system.", "", 0.97),
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_min": 2, "prompt_lookup_max": 5}


def decode(engine: Engine, prompt: tuple[int, ...], outputs: int, streams: int) -> tuple[float, list[int | None]]:
    """Tokens a second from the time that every stream has its first, and the first stream's tokens."""
    params = SamplingParams(outputs, temperature=0)
    seen = [(time.perf_counter(), one) for one in engine.run(Request(id, prompt, params) for id in range(streams))]
    start = max(next(i for i, (_, one) in enumerate(seen) if one.id == id) for id in range(streams))
    return (len(seen) - 1 - start) / (seen[-1][0] - seen[start][0]), [one.token for _, one in seen if not one.id]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--draft", help="a draft model (default: ngram)")
    parser.add_argument("--outputs", type=int, default=250)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    fields = {"model": args.draft, "num_speculative_tokens": 4} if args.draft else NGRAM
    settings = EngineConfig(kv_cache_memory_bytes=2**30, speculative_config=speculative_config(json.dumps(fields)))
    config = locate_files(Config(ModelConfig(args.model), engine=settings))
    model, tokenizer = load_model(config.model), Tokenizer.load(config.model.path)
    bundle = open_bundle(args.kv_bundle, config.model) if args.kv_bundle else None
    engines = [Engine(model, one, bundle) for one in (replace(config.engine, speculative_config=None), config.engine)]
    print(f"{model.decoder.ops.description}; {engines[0].info.cache_mode} cache; {config.engine.speculative_config}")
    for name, (question, opening, target) in TASKS.items():
        chat = tokenizer.pretrained.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        prompt = tuple(tokenizer.pretrained.encode(chat + opening, add_special_tokens=False))
        runs: list[list[tuple[float, list[int | None]]]] = [[], []]
        for turn in range(args.rounds):
            for which in (turn % 2, 1 - turn % 2):
                runs[which].append(decode(engines[which], prompt, args.outputs, args.streams))
        plain, drafted = (median(rate for rate, _ in own) for own in runs)
        same = sum(a == b for (_, a), (_, b) in zip(*runs, strict=True))
        print(
            f"{name}: {plain:.1f} tokens/s plain, {drafted:.1f} with drafts; the same output in {same} of {args.rounds}"
        )
        verdict("  Against plain decoding", drafted / plain, target)


if __name__ == "__main__":
    main()
