"""Tasks in the manner of RULER (arXiv 2404.06654), made to fill a context of any length.

- retrieval: find the numbers of some of the names that are scattered through a long text.
- tracing: follow a value through a chain of assignments, past another chain.
- aggregation: name the commonest words of a long list.
"""

import random
import re
import string
from collections.abc import Callable, Sequence
from functools import cache, partial
from pydoc_data.topics import topics
from typing import NamedTuple

from aquaserve.evaluation.marks import share_named
from aquaserve.evaluation.task import Question, Task, asked, longest_within
from aquaserve.tokenizer.tokenizer import Tokenizer

ANSWER_TOKENS = 64
_FILLER = (
    "The ferry leaves at dawn.",
    "Rain fell on the hills all week.",
    "A kettle hums in the next room.",
    "The road bends past the old mill.",
    "Nobody hurried.",
)


class _Puzzle(NamedTuple):
    """One question, whose text can be made at any size."""

    text: Callable[[int], str]  # from a size, of which each unit takes at least a token
    cue: str
    wanted: Sequence[str]


@cache
def _words() -> list[str]:
    return sorted(set(re.findall(r"(?<= )[a-z]{5,8}(?= )", " ".join(topics.values()))))


def _scatter(rng: random.Random, lines: Sequence[str]) -> Callable[[int], str]:
    """Puts the lines, in order, at random depths of a filler."""
    depths = sorted(rng.random() for _ in lines)

    def text(size: int) -> str:
        parts = [_FILLER[i % len(_FILLER)] for i in range(size // 3)]
        for depth, line in reversed(list(zip(depths, lines, strict=True))):
            parts.insert(int(depth * (size // 3)), line)
        return " ".join(parts)

    return text


def _retrieval(rng: random.Random) -> _Puzzle:
    numbers = dict(zip(rng.sample(_words(), 8), map(str, rng.sample(range(10**5, 10**6), 8)), strict=True))
    hidden = _scatter(rng, [f"The locker number of '{name}' is {number}." for name, number in numbers.items()])
    names = rng.sample(list(numbers), 3)
    listed = "'{}', '{}' and '{}'".format(*names)
    return _Puzzle(
        lambda size: f"Some locker numbers are hidden in this text.\n\n{hidden(size)}\n\nWhat are those of {listed}?",
        f"The locker numbers of {listed} are",
        [numbers[name] for name in names],
    )


def _tracing(rng: random.Random) -> _Puzzle:
    values = list(map(str, rng.sample(range(10**4, 10**5), 2)))
    chains = [["".join(rng.choices(string.ascii_uppercase, k=4)) for _ in range(4)] for _ in values]
    steps = [iter(zip(chain, [value, *chain], strict=False)) for value, chain in zip(values, chains, strict=True)]
    hidden = _scatter(rng, ["Let {} = {}.".format(*next(steps[i])) for i in rng.sample([0, 1] * 4, 8)])
    question = f"Which four variables end up with the value {values[0]}?"
    return _Puzzle(
        lambda size: f"Some assignments are hidden in this text.\n\n{hidden(size)}\n\n{question}",
        f"The four variables that have the value {values[0]}, directly or through another, are",
        chains[0],
    )


def _aggregation(rng: random.Random) -> _Puzzle:
    words, seed = rng.sample(_words(), len(_words())), rng.random()
    common, rare = words[:5], words[5:]

    def text(size: int) -> str:
        listed = common * (size // 25 + 3) + [rare[i % len(rare)] for i in range(size * 4 // 5)]
        random.Random(seed).shuffle(listed)
        return f"Read this list of words.\n\n{', '.join(listed)}\n\nWhich five words occur most often in it?"

    return _Puzzle(text, "The five words that occur most often are", common)


PUZZLES = {"retrieval": _retrieval, "tracing": _tracing, "aggregation": _aggregation}


def generate_task(name: str, tokenizer: Tokenizer, context: int, samples: int) -> Task:
    """The same questions every time, each of which nearly fills the context."""

    def question(puzzle: _Puzzle) -> Question:
        room, what = context - ANSWER_TOKENS, f"The task {name}"
        prompt = longest_within(room, lambda size: asked(tokenizer, puzzle.text(size), puzzle.cue), context, what)
        return Question(prompt, ANSWER_TOKENS, partial(share_named, wanted=puzzle.wanted))

    return Task(name, [question(PUZZLES[name](random.Random(f"{name} {i}"))) for i in range(samples)])
