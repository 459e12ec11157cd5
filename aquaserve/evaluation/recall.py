"""Measures whether a model still finds facts that were planted at many depths of a long context.

A fact gives a name a four-digit code. A page or more after the last one, each fact's sentence is begun again, and it
counts as recalled if greedy decoding would finish it with the whole code. Perplexity barely notices such lookups.
"""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from aquaserve.calibration.loss import Reader
from aquaserve.config.paging import PAGE
from aquaserve.system.errors import UserError

FACTS_PER_CONTEXT = 20
_COLOURS = [
    "amber",
    "black",
    "blue",
    "bronze",
    "crimson",
    "golden",
    "green",
    "grey",
    "orange",
    "pink",
    "purple",
    "red",
    "silver",
    "violet",
    "white",
    "yellow",
]
_THINGS = [
    "anchor",
    "badger",
    "candle",
    "dolphin",
    "engine",
    "falcon",
    "garden",
    "hammer",
    "island",
    "jacket",
    "kettle",
    "lantern",
    "mirror",
    "needle",
    "orchard",
    "piano",
    "quarry",
    "rabbit",
    "saddle",
    "tiger",
    "umbrella",
    "valley",
    "walnut",
    "zebra",
]


class Haystack(NamedTuple):
    """A context with facts planted in it, followed by the questions about them."""

    tokens: list[int]
    answers: list[range]  # the positions of each code, where it is asked for


def build_haystacks(
    tokenizer: PreTrainedTokenizerBase, fillers: Sequence[Sequence[int]], context: int, facts: int
) -> list[Haystack]:
    """Builds contexts that hold `facts` facts in all. `fillers` are rows of `context` tokens, used in turn."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False).input_ids

    stacks: list[Haystack] = []
    rng, each = random.Random(0), max(1, min(FACTS_PER_CONTEXT, context // 100))
    for first in range(0, facts, each):
        things = rng.sample(_THINGS, min(each, facts - first))
        starts = [f"\nThe {rng.choice(_COLOURS)} {thing}'s code is" for thing in things]
        codes = [
            f"{start} {code}" for start, code in zip(starts, rng.sample(range(1000, 10000), len(starts)), strict=True)
        ]
        planted, asked = [encode(f"{text}.\n") for text in codes], [encode(f"{text}.") for text in codes]
        filler = fillers[len(stacks) % len(fillers)][: max(context - sum(map(len, planted + asked)), 0)]
        if (room := len(filler) - PAGE) < PAGE:
            raise UserError(
                f"Recall needs a longer text or --context: {len(filler)} tokens are too few to hide facts in."
            )
        tokens, answers, cuts = [], [], [0, *(8 + (room - 8) * i // len(planted) for i in range(len(planted)))]
        for start, end, fact in zip(cuts, cuts[1:], planted, strict=False):
            tokens += [*filler[start:end], *fact]
        tokens += filler[cuts[-1] :]
        for i in rng.sample(range(len(asked)), len(asked)):
            answers.append(range(len(tokens) + len(encode(starts[i])), len(tokens) + len(encode(codes[i]))))
            tokens += asked[i]
        stacks.append(Haystack(tokens, answers))
    return stacks


def recall(readers: Mapping[str, Reader], stacks: Sequence[Haystack]) -> dict[str, list[bool]]:
    """Whether each reader recalls each fact."""
    found: dict[str, list[bool]] = {name: [] for name in readers}
    for tokens, answers in tqdm(stacks, desc="Measuring recall", unit=" texts") if stacks else ():
        positions = torch.tensor([position for answer in answers for position in answer])
        for name, reader in readers.items():
            guesses = reader.head.logits(reader.states(tokens)[positions - 1]).argmax(1).cpu()
            right = (guesses == torch.tensor(tokens)[positions]).split([len(answer) for answer in answers])
            found[name] += (bool(answer.all()) for answer in right)
    return found
