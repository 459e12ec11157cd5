"""Which tokens keep an output inside a grammar, by llguidance, which is imported only for the first grammar.

llguidance doesn't limit the work of compiling, so a client's grammar must first pass `frontend/grammar_trial.py`.
It limits that of a mask loosely, so a grammar that once holds up a step is failed for every output that uses it.
All of a step's masks share a budget, and a draw whose mask doesn't fit in it is postponed.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aquaserve.system.errors import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 32
MASK_CPU_SECONDS = 0.2  # an ordinary mask takes about a millisecond
STEP_CPU_SECONDS = 0.025  # after which a step begins no further mask


class _TokenizerAdapter:
    """A tokenizer, as llguidance reads one."""

    is_tokenizer_wrapper = True
    bos_token_id = None
    eos_token_id = None  # so it appends one of its own, which stands for all that end a request

    def __init__(self, tokens: list[bytes], controls: frozenset[int]) -> None:
        self.tokens = tokens
        self.special_token_ids = [*controls, *(id for id, data in enumerate(tokens) if not data)]

    def __call__(self, text: str) -> list[int]:
        raise NotImplementedError("A grammar must set no_forcing, which leaves tokenization to the model.")


class GrammarVocabulary:
    """The bytes of each token, for compiling grammars. A grammar matches `controls` by id, never as text."""

    def __init__(self, tokens: list[bytes], controls: frozenset[int]) -> None:
        self.tokens, self.controls = tokens, controls
        self._tokenizer: LLTokenizer | None = None
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def __reduce__(self) -> tuple[Any, ...]:
        return GrammarVocabulary, (self.tokens, self.controls)

    def index(self) -> "LLTokenizer":
        """llguidance's index of the tokens. Making it holds the GIL for seconds, so a server does so at start-up."""
        from llguidance import LLTokenizer

        self._tokenizer = self._tokenizer or LLTokenizer(_TokenizerAdapter(self.tokens, self.controls))  # type: ignore[arg-type]
        return self._tokenizer

    def compile(self, source: str) -> "Grammar":
        """Compiles a grammar, without holding the GIL. Raises InvalidRequest."""
        return Grammar(source, self, self._compiled(source))

    def _compile(self, source: str) -> "_CompiledGrammar":
        from llguidance import LLMatcher, LLParserLimits

        # Its default for a row is too few for an object with 500 optional properties.
        limits = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
        start = LLMatcher(self.index(), source, log_level=0, limits=limits)
        start.compute_bitmask()  # some faults show only now
        if start.is_error():
            raise InvalidRequest(f"The output cannot be constrained so: {start.get_error().splitlines()[0][:200]}")
        return _CompiledGrammar(start)


@dataclass
class _CompiledGrammar:
    """What all outputs of one grammar share."""

    start: "LLMatcher"  # never advanced, only copied
    slowest: float = 0.0  # of its masks so far, in seconds
    too_slow: bool = False


@dataclass(frozen=True)
class Grammar:
    """What an output must match. Only its source crosses to the engine's process, whose loop compiles it there."""

    source: str = field(repr=False)  # in llguidance's Lark syntax
    vocabulary: GrammarVocabulary | None = field(default=None, compare=False)
    compiled: _CompiledGrammar | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, (self.source,)


class GrammarMatcher:
    """One output's place in its grammar. It follows the tokens alone, so a preemption doesn't disturb it."""

    def __init__(self, grammar: Grammar, ends: frozenset[int], prompt_length: int) -> None:
        self.failed = False  # the grammar proved too complex, so the output must end in an error
        assert grammar.vocabulary
        self._compiled = grammar.compiled or grammar.vocabulary._compiled(grammar.source)
        self._known = len(grammar.vocabulary.tokens)
        self._ends = np.array(list(ends), np.uint32)
        self._matcher: LLMatcher | None = None  # made late, so that a waiting request holds none
        self._taken = prompt_length

    @property
    def slowest(self) -> float:
        """The seconds that its grammar's slowest mask took, for any output."""
        return self._compiled.slowest

    def allowed(self, tokens: Sequence[int], vocab_size: int, may_end: bool) -> NDArray[np.int32]:
        """A bit for each token that can follow these. There is always one: where nothing else can, an end does."""
        words = np.zeros(-(-vocab_size // 32), np.uint32)  # a model may pad its vocabulary beyond the tokenizer's
        complete = False
        if mask := self._mask(tokens):
            given, (whole, rest) = np.frombuffer(mask, np.uint32), divmod(min(self._known, vocab_size), 32)
            words[:whole], complete = given[:whole], bool(given[self._known // 32] >> self._known % 32 & 1)
            if rest:
                words[whole] = given[whole] & (1 << rest) - 1
        self.failed = not mask
        places, bits = self._ends // 32, np.uint32(1) << self._ends % 32
        np.bitwise_and.at(words, places, ~bits)
        if (may_end and complete) or not words.any():
            np.bitwise_or.at(words, places, bits)
        return words.view(np.int32)

    def _mask(self, tokens: Sequence[int]) -> bytes | None:
        if self._compiled.too_slow:
            return None
        matcher = self._matcher = self._matcher or self._compiled.start.deep_copy()
        began = time.thread_time()
        for token in tokens[self._taken :]:
            matcher.consume_token(token)
        self._taken = len(tokens)
        mask = matcher.compute_bitmask()
        self._compiled.slowest = max(self.slowest, time.thread_time() - began)
        self._compiled.too_slow = self.slowest > MASK_CPU_SECONDS
        return None if matcher.is_error() else mask
