"""What --quantization loses and takes, beside llama.cpp's Q8_0 and Q4_0 on the same tokens.

    python benchmarks/weights.py [MODEL] --text wiki.test.raw --peer llama-perplexity --gguf F16 Q8_0 Q4_0

Each is held to its own program's run of the 16-bit weights. As llama-perplexity does, this cuts the text into pieces of
512 tokens, and scores the second half of each.
"""

import os
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from workload import make_parser, verdict

from aquaserve.calibration.bundles import with_quantization
from aquaserve.calibration.text import file_rows
from aquaserve.config.settings import ModelConfig
from aquaserve.models.decoder import Decoder
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.hub import locate_model
from aquaserve.models.loading.model import load_model

PIECE = 512


def log_probabilities(decoder: Decoder, rows: list[list[int]]) -> torch.Tensor:
    device = decoder.ops.device
    context = CachelessAttention(decoder.spec, torch.arange(PIECE, device=device))
    with decoder.ops.exclusive():
        states = [decoder.forward(torch.tensor(row, dtype=torch.int32, device=device), context) for row in rows]
        return torch.cat([decoder.logits(x[PIECE // 2 : -1]).float().log_softmax(1) for x in states])


def held_bytes(decoder: Decoder) -> int:
    matrices = {id(matrix): matrix for matrix in (decoder.embedding, *(one.matrix for one in decoder.products()))}
    return sum(part.nbytes for one in matrices.values() for part in vars(one).values() if torch.is_tensor(part))


def peer_divergences(program: Path, files: list[Path], text: Path, pieces: int) -> list[float]:
    with tempfile.NamedTemporaryFile() as logits:
        common = [program, "-f", text, "-c", str(PIECE), "--chunks", str(pieces), "--kl-divergence-base", logits.name]
        subprocess.run([*common, "-m", files[0]], check=True, capture_output=True)
        runs = [
            subprocess.run([*common, "-m", file, "--kl-divergence"], check=True, capture_output=True)
            for file in files[1:]
        ]
    return [float(re.findall(rb"Mean +KLD: +([\d.]+)", run.stdout + run.stderr)[0]) for run in runs]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--pieces", type=int, default=8)
    parser.add_argument("--peer", type=Path, required=True, help="llama-perplexity")
    parser.add_argument("--gguf", type=Path, nargs=3, required=True, metavar=("F16", "Q8_0", "Q4_0"))
    args = parser.parse_args()
    model = locate_model(ModelConfig(args.model))
    rows = file_rows(args.text, model.path, PIECE, args.pieces * PIECE)
    exact = log_probabilities(load_model(model).decoder, rows)
    theirs = peer_divergences(args.peer, args.gguf, args.text, args.pieces)
    for method, file, their_kl in zip(("int8", "int4"), args.gguf[1:], theirs, strict=True):
        decoder = load_model(with_quantization(replace(model, quantization=method))).decoder
        kl = float((exact.exp() * (exact - log_probabilities(decoder, rows))).sum(1).mean())
        size, their_size = held_bytes(decoder), os.path.getsize(file)
        print(f"{method}: KL {kl:.5f} in {size / 1e6:.1f} MB. {file.name}: {their_kl:.5f} in {their_size / 1e6:.1f} MB")
        verdict("  Its KL over ours", their_kl / kl, 1)
        verdict("  Its bytes over ours", their_size / size, 1 / 1.05)


if __name__ == "__main__":
    main()
