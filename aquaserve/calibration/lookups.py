"""Weaves long-range lookups into calibration text.

What a model writes freely leans on its last few hundred tokens. Sensitivities measured on that alone starve the
parts of the keys and values that find and copy a detail from far back, and recall falls while perplexity holds.
"""

import random
import re
import string
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from aquaserve.config.paging import PAGE, SINKS

# One row's entries share a form, so that only the name tells them apart. None is that of evaluation/recall.py.
FORMS = (
    ("\n{name} can be reached on {value}.", string.digits),
    ('\n"{name}": "{value}",', string.ascii_uppercase + string.digits),
    ("\nThe ticket for {name} was filed as {value}.", string.digits),
    ("\n{name} = {value}", string.digits),
)
TOKENS_PER_ENTRY = 80  # of the row, most of them its own text


def insert_lookups(tokenizer: PreTrainedTokenizerBase, row: Sequence[int], seed: int) -> list[int]:
    """Inserts name-value entries through `row`, and repeats them shuffled at its end. The length stays the same."""
    rng, count = random.Random(seed), len(row) // TOKENS_PER_ENTRY
    words = sorted(set(re.findall(r"[^\W\d_]{4,10}", tokenizer.decode(row, clean_up_tokenization_spaces=False))))
    form, alphabet = FORMS[seed % len(FORMS)]
    entries = []
    for word in rng.sample(words, min(count, len(words))):
        value = "".join(rng.choices(alphabet, k=rng.randint(3, 6)))
        entries.append(tokenizer(form.format(name=word, value=value) + "\n", add_special_tokens=False).input_ids)
    while entries and (own := len(row) - 2 * sum(map(len, entries))) < 3 * PAGE:
        entries.pop()
    if not entries:
        return list(row)

    woven, start = [], 0
    for end, entry in zip(sorted(rng.sample(range(SINKS, own - PAGE), len(entries))), entries, strict=True):
        woven += [*row[start:end], *entry]
        start = end
    return [*woven, *row[start:own], *(token for entry in rng.sample(entries, len(entries)) for token in entry)]
