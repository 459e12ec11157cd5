"""Ways of marking an answer against a reference, from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_WORD = re.compile(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+")  # Chinese goes by characters
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def share_named(answer: str, wanted: Sequence[str]) -> float:
    """The share of the wanted words that the answer has."""
    return len({word.lower() for word in wanted} & set(_WORD.findall(answer.lower()))) / len(wanted)


def last_number(text: str) -> float | None:
    return next((float(number.replace(",", "")) for number in reversed(_NUMBER.findall(text))), None)


def same_result(answer: str, reference: str) -> float:
    return float(last_number(answer) == last_number(reference))


def _f_score(shared: int, ours: Sequence[str], theirs: Sequence[str]) -> float:
    return 2 * shared / (len(ours) + len(theirs)) if shared else 0.0


def word_f1(answer: str, reference: str) -> float:
    """F1 over words, without regard to their order, case, punctuation or articles."""
    ours, theirs = (
        [word for word in _WORD.findall(text.lower().translate(_NO_PUNCTUATION)) if word not in ("a", "an", "the")]
        for text in (answer, reference)
    )
    return _f_score((Counter(ours) & Counter(theirs)).total(), ours, theirs)


def rouge_l(answer: str, reference: str) -> float:
    """F1 of the longest subsequence of words that the two have in common."""
    ours, theirs = (_WORD.findall(text.lower()) for text in (answer, reference))
    longest = [0] * (len(theirs) + 1)
    for word in ours:
        before = longest.copy()
        for i, other in enumerate(theirs):
            longest[i + 1] = before[i] + 1 if word == other else max(before[i + 1], longest[i])
    return _f_score(longest[-1], ours, theirs)


def right_numbers(answer: str, reference: str) -> float:
    """The share of the answer's numbers that are the reference's one."""
    numbers, wanted = re.findall(r"\d+", answer), re.findall(r"\d+", reference)[:1]
    return sum(number in wanted for number in numbers) / max(len(numbers), 1)


def right_class(answer: str, reference: str, classes: Sequence[str]) -> float:
    """1 if the answer names the right class alone, and a share of that if it names others too."""
    named = [name for name in classes if name in answer and (name == reference or name not in reference)]
    return 1 / len(named) if reference in named else 0.0


def line_similarity(answer: str, reference: str) -> float:
    """How like the reference the answer's first line of code is, character by character."""
    lines = (line for line in answer.lstrip("\n").split("\n") if not any(mark in line for mark in ("`", "#", "//")))
    return SequenceMatcher(None, next(lines, ""), reference).ratio()
