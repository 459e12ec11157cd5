"""Tokens to calibrate on: the model's own writing or the user's file, and a long text to measure on."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from aquaserve.calibration.sizes import CONTEXT, LONG_CONTEXT
from aquaserve.calibration.writing import ESSAYS, Style, write
from aquaserve.config.settings import ModelConfig
from aquaserve.models.loading.configs import read_spec
from aquaserve.system.errors import UserError
from aquaserve.system.user_files import read_corpus
from aquaserve.tokenizer.loading import load_tokenizer


def file_rows(path: Path, folder: Path, context: int, tokens: int) -> list[list[int]]:
    return _rows(read_corpus(path), folder, context, tokens)


def long_row(folder: Path) -> list[int]:
    """A long text that people wrote: the start of the language reference that comes with Python."""
    context = min(LONG_CONTEXT, read_spec(folder).max_length)
    return _rows(" ".join("".join(topics.values()).split()), folder, context, context)[0]


def _rows(text: str, folder: Path, context: int, tokens: int) -> list[list[int]]:
    """The text's first `tokens` tokens, in rows of `context`, each begun as the tokenizer begins a text."""
    tokenizer = load_tokenizer(folder)
    start = [i for i in tokenizer("a").input_ids[:1] if i == tokenizer.bos_token_id]
    size = 8 * tokens + 64  # characters. Tokenizing the whole of a huge file would take minutes.
    while len(ids := tokenizer(text[:size], add_special_tokens=False, verbose=False).input_ids) < tokens + 64:
        if size >= len(text):
            break
        size *= 2
    step = max(context - len(start), 1)
    rows = [start + ids[i : i + step] for i in range(0, len(ids), step)][: -(-tokens // context)]
    rows[-1] = rows[-1][: tokens - context * (len(rows) - 1)]
    return rows


def sample_tokens(
    model: ModelConfig, tokens: int, data: Path | None = None, seed: int = 0, styles: Sequence[Style] = (ESSAYS,)
) -> Tensor:
    """int32 [rows, length]: at least `tokens` tokens. A file that is shorter gives what it has, in two rows or more."""
    context = min(CONTEXT, read_spec(model.path).max_length, tokens)
    rows = -(-tokens // context)
    if data is None:
        return write(model, Counter(islice(cycle(styles), rows)), context, seed)  # a style may be named many times
    found = file_rows(data, model.path, context, rows * context)
    whole = [row for row in found if len(row) == context]
    if len(whole) < min(rows, 2):
        have = sum(map(len, found))
        raise UserError(f"{data} has {have:,} tokens. It needs {2 * context:,} at the least, and ideally {tokens:,}.")
    return torch.tensor(whole, dtype=torch.int32)
