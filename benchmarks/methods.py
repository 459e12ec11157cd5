"""The record's loss by method: ours, the paper's, and the paper's quantizer with no predictor.

    python benchmarks/methods.py [MODEL] --text FILE...

All three are fitted on the same self-written text.
"""

from dataclasses import replace
from pathlib import Path

from workload import bundle_of, make_parser

from aquaserve.calibration.calibrate import STYLES, vary_rows
from aquaserve.calibration.capture import capture
from aquaserve.calibration.fit import fit_fisher, fit_paper
from aquaserve.calibration.loss import score
from aquaserve.calibration.sizes import CONTEXT, tokens_wanted
from aquaserve.calibration.text import file_rows, sample_tokens
from aquaserve.config.settings import ModelConfig
from aquaserve.evaluation.reader import EngineReader
from aquaserve.models.loading.hub import locate
from aquaserve.models.loading.model import load_model
from aquaserve.tokenizer.tokenizer import Tokenizer


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    config = ModelConfig(locate(args.model))
    model, bundle = load_model(config), bundle_of(args, config)
    rows = sample_tokens(config, tokens_wanted(model.decoder.spec.heads.width), styles=STYLES)
    vary_rows(config, rows)
    with capture(config.path, rows) as found:
        codes = {
            "fisher": fit_fisher(found, 2),
            "paper": fit_paper(found, 2),
            "no predictor": fit_paper(found, 2, predict=False),
        }
    tokenizer = Tokenizer.load(config.path)
    readers = {"exact": EngineReader(model, None, "exact", CONTEXT, tokenizer)}
    readers |= {
        name: EngineReader(model, replace(bundle, codes=tuple(own)), "record", CONTEXT, tokenizer)
        for name, own in codes.items()
    }
    for text in args.text:
        scores = score(readers, file_rows(text, config.path, CONTEXT, args.tokens))
        for name in codes:
            bits, loss = readers[name].engine.info.bits_per_value, scores[name].loss
            print(
                f"{text.name:<16}{name:<14}{bits:.2f} bits {loss.perplexity_rise:>+8.2%}   KL {loss.kl:.4f}", flush=True
            )


if __name__ == "__main__":
    main()
