"""How much sooner a conversation goes on when it is kept as records.

python benchmarks/conversations.py [MODEL]
"""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from workload import bundle_of, make_parser, prompt, timed, verdict

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.loading.hub import locate
from aquaserve.models.loading.model import Model, load_model
from aquaserve.worker.request import Request, SamplingParams

SMALL = EngineConfig(kv_cache_memory_bytes=128 << 20)


def drop_from_page_cache(folder: Path) -> None:
    for file in folder.rglob("*.page"):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(model: Model, bundle: Bundle, length: int, rounds: int) -> None:
    times: dict[str, list[float]] = {"cold": [], "records in memory": [], "records on disk": []}
    for turn in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            config, ids = replace(SMALL, kv_cache_dir=Path(folder)), prompt(length, turn)
            engine = Engine(model, config, bundle)
            times["cold"].append(timed(engine, ids, 1).first_token)
            for other in range(3):  # these take the room of its hot copies
                timed(engine, prompt(length, 100 + other), 1)
            before = engine.stats().rebuilds
            timing = timed(engine, ids, 1)
            if (engine.stats().rebuilds - before) * engine.info.block_size != timing.cached:
                raise SystemExit("The conversation was not held as records alone.")
            times["records in memory"].append(timing.first_token)

            assert engine.runner.tiers
            engine.runner.tiers.flush()
            drop_from_page_cache(Path(folder))
            times["records on disk"].append(timed(Engine(model, config, bundle), ids, 1).first_token)
    cold = median(times.pop("cold"))
    print(f"First token of {length:,}, from cold: {cold * 1000:.0f} ms")
    for name, found in times.items():
        verdict(f"  from {name}, {median(found) * 1000:.0f} ms", cold / median(found), 10)


def turns(model: Model, bundle: Bundle, conversations: int, length: int, later_turns: int) -> None:
    means = {}
    for form in ("exact", "adaptive"):
        engine, later = Engine(model, replace(SMALL, kv_cache=form), bundle), []
        texts = [prompt(length - 64, seed) for seed in range(conversations)]
        for turn in range(1 + later_turns):
            for number, text in enumerate(texts):
                text += prompt(32, 1000 * (turn + 1) + number)
                timing = timed(engine, text, 32)
                text += timing.tokens
                later += [timing] * (turn > 0)
        means[form] = sum(timing.total for timing in later) / len(later)
        cached = sum(timing.cached for timing in later) / len(later)
        print(f"{form}: a later turn takes {means[form] * 1000:.0f} ms, with {cached:,.0f} tokens cached", flush=True)
    verdict(f"  {conversations} conversations in 128 MiB", means["exact"] / means["adaptive"], 5)


def beside_a_long_context(model: Model, bundle: Bundle) -> None:
    engine = Engine(model, EngineConfig(kv_cache_memory_bytes=64 << 20), bundle)
    alone = timed(engine, prompt(32), 400).total
    long = tuple(prompt(engine.scheduler.cache.layout.hot_length + 1))
    engine.add(Request(1, long, SamplingParams(engine.info.max_model_len - len(long), ignore_eos=True)))
    while not engine.step():
        pass
    engine.add(Request(2, tuple(prompt(32)), SamplingParams(400, temperature=0, ignore_eos=True)))
    start = time.perf_counter()
    while not any(output.id == 2 and output.finish for output in engine.step()):
        pass
    pace = alone / (time.perf_counter() - start)
    print(f"Beside {len(long):,} tokens attended as records, a stream keeps {pace:.2f} of its pace (target about 0.5)")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--later-turns", type=int, default=2)
    args = parser.parse_args()
    config = ModelConfig(locate(args.model))
    model, bundle = load_model(config), bundle_of(args, config)
    print(model.decoder.ops.description)
    first_token(model, bundle, 4000, args.rounds)
    turns(model, bundle, 16, 2000, args.later_turns)
    beside_a_long_context(model, bundle)


if __name__ == "__main__":
    main()
