"""One stream's prefill and decode speed in each cache form, as ratios to `exact` in the same run.

    python benchmarks/forms.py [MODEL]

Forms take turns, and each figure is the median of its rounds.
"""

from statistics import median

from workload import bundle_of, make_parser, prompt, timed, verdict

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.hub import locate
from aquaserve.models.loading.model import load_model

FORMS = ("exact", "adaptive", "direct", "aqua")
DECODE_TARGETS = {256: 1 / 1.05, 8000: 1.2}  # for adaptive
PREFILL_TARGET = 1 / 1.2


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 512, 2048, 8000])
    parser.add_argument("--forms", choices=FORMS[1:], nargs="+", default=FORMS[1:])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    config = ModelConfig(locate(args.model))
    model, bundle = load_model(config), bundle_of(args, config)
    engines = {
        form: Engine(model, EngineConfig(kv_cache=form, kv_cache_memory_bytes=2**30), bundle)
        for form in ("exact", *args.forms)
    }
    print(model.decoder.ops.description)

    for context in args.contexts:
        prefill: dict[str, list[float]] = {form: [] for form in engines}
        decode: dict[str, list[float]] = {form: [] for form in engines}
        for turn in range(args.rounds):
            # Long prompts are new in two rounds only. After that they hit the cache, and only decode is timed.
            ids = prompt(context, seed=context + (turn if context <= 2048 else min(turn, 1)))
            for form in list(engines)[:: (-1) ** turn]:
                timing = timed(engines[form], ids, 9 if form == "aqua" else 65)
                decode[form].append(timing.decode_rate)
                prefill[form] += [] if timing.cached else [context / timing.first_token]
        rates = {form: (median(prefill[form]), median(decode[form])) for form in engines}
        for form, (reading, writing) in rates.items():
            print(f"context {context:>5} {form:<9} prefill {reading:>6.0f} tokens/s   decode {writing:>6.1f} tokens/s")
        if "adaptive" in rates:
            verdict("  adaptive's prefill", rates["adaptive"][0] / rates["exact"][0], PREFILL_TARGET)
            if context in DECODE_TARGETS:
                verdict("  adaptive's decode", rates["adaptive"][1] / rates["exact"][1], DECODE_TARGETS[context])


if __name__ == "__main__":
    main()
