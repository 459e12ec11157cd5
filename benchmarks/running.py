"""How many requests really run at once in a budget, against the arithmetic of an 8-bit cache with no overhead.

    python benchmarks/running.py [MODEL] [--memory 256M]

More distinct requests arrive than can fit. The count is the most that get a token in one step, and it stands only if
they all reach their full length with none preempted.
"""

from workload import bundle_of, make_parser, prompt, verdict

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.config.values import size
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.hub import locate
from aquaserve.models.loading.model import load_model
from aquaserve.worker.request import Request, SamplingParams

OUTPUT = 120
TARGETS = {2048: 1.5, 8192: 2.0}


def running_at_once(engine: Engine, context: int, offered: int) -> int:
    for id in range(offered):
        engine.add(Request(id, tuple(prompt(context - OUTPUT, id)), SamplingParams(OUTPUT, 0, ignore_eos=True)))
    most = 0
    while engine.busy:
        outputs = engine.step()
        most = max(most, len(outputs))
        if any(output.finish == "error" for output in outputs):
            raise SystemExit("A request failed.")
        for id in list(engine.scheduler.waiting) if any(output.finish for output in outputs) else ():
            engine.abort(id)  # it would only take the place of one that has ended
    if engine.stats().preemptions:
        raise SystemExit("A request was preempted.")
    return most


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--memory", type=size, default=256 << 20)
    parser.add_argument("--host-memory", type=lambda text: size(text, least=0), default=1 << 30)
    args = parser.parse_args()
    config = ModelConfig(locate(args.model))
    model, bundle = load_model(config), bundle_of(args, config)
    for context, target in TARGETS.items():
        sizes = {"kv_cache_memory_bytes": args.memory, "kv_host_memory_bytes": args.host_memory}
        engine = Engine(model, EngineConfig(**sizes, max_model_len=context), bundle)
        placement = engine.runner.cache.placement
        fp8 = args.memory / placement.values_per_token / context
        ours = running_at_once(engine, context, int(3 * fp8) + 1)
        verdict(f"{ours} of {context:,} tokens, where 8 bits have room for {fp8:.2f}", ours / max(int(fp8), 1), target)
        page, block = engine.runner.cache.layout.page, placement.block_bytes
        idle = placement.bits_per_value("kept") + 8 * page.sinks * block / context / placement.values_per_token
        print(f"  An idle one takes {idle:.2f} bits a value on the device, its sinks included (target 1.6)")


if __name__ == "__main__":
    main()
