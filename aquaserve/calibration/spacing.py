"""Respaces calibration text, as other writers and editors would have saved it.

A model makes attention sinks of the first few tokens that end a sentence or a paragraph, and an error in one is felt
by the whole text. It writes those tokens in one way, and a stray space or a carriage return makes another token of
each. Codes that never saw that token drop what sets it apart.
"""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from aquaserve.calibration.sizes import PIECE
from aquaserve.config.paging import SINKS

# Each is a pattern and its replacement.
SPACED_PUNCTUATION = r"(?<=\w)[.,;:!?)']", r" \g<0>"  # as in tokenized corpora, and some of it in French
TRAILING_SPACES = r"\n+", " \n"
WINDOWS_LINES = r"\n", "\r\n"
ONE_LINE = r"\n+", " "
SPACINGS = ((SPACED_PUNCTUATION, TRAILING_SPACES), (WINDOWS_LINES,), (TRAILING_SPACES,), (SPACED_PUNCTUATION, ONE_LINE))


def respace(tokenizer: PreTrainedTokenizerBase, row: Sequence[int], first: int) -> list[int]:
    """Gives each piece of `row` the next of the `SPACINGS`, from the `first`. The length stays the same."""
    respaced: list[int] = []
    for turn, start in enumerate(range(0, len(row), PIECE), first):
        piece = row[start : start + PIECE]  # its opening may have special tokens, so that is kept
        text = tokenizer.decode(piece[SINKS:], clean_up_tokenization_spaces=False)
        for pattern, replacement in SPACINGS[turn % len(SPACINGS)]:
            text = re.sub(pattern, replacement, text)
        respaced += [*piece[:SINKS], *tokenizer(text, add_special_tokens=False).input_ids]
    return [*respaced[: len(row)], *row[len(respaced) :]]
