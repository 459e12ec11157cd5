"""Which tokens keep an output inside a grammar, by llguidance, which is imported only once a lexicon is put to use.

llguidance limits the work of each mask, but not that of compiling, so a client's grammar must first have passed
`server/grammar_trial.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aquaserve.engine.request import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 32


class _Table:
    """A tokenizer, as llguidance reads one."""

    is_tokenizer_wrapper = True
    bos_token_id = None
    eos_token_id = None  # so it appends one of its own, which stands for all that end a request

    def __init__(self, tokens: list[bytes], controls: frozenset[int]) -> None:
        self.tokens = tokens
        self.special_token_ids = [*controls, *(id for id, data in enumerate(tokens) if not data)]

    def __call__(self, text: str) -> list[int]:
        raise NotImplementedError("A grammar must set no_forcing, which leaves tokenization to the model.")


class Lexicon:
    """The bytes of each token. A grammar matches `controls` by id, never as text."""

    def __init__(self, tokens: list[bytes], controls: frozenset[int]) -> None:
        self.tokens, self.controls = tokens, controls
        self._tokenizer: LLTokenizer | None = None
        self._start = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lexicon, (self.tokens, self.controls)

    def index(self) -> "LLTokenizer":
        """The first call holds the GIL for up to seconds, so a server makes it at start-up."""
        from llguidance import LLTokenizer

        self._tokenizer = self._tokenizer or LLTokenizer(_Table(self.tokens, self.controls))  # type: ignore[arg-type]
        return self._tokenizer

    def compile(self, source: str) -> "Grammar":
        """Releases the GIL. Raises InvalidRequest."""
        return Grammar(source, self, self._start(source))

    def _compile(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        start = LLMatcher(self.index(), source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        start.compute_bitmask()  # some faults show only now
        if start.is_error():
            raise InvalidRequest(f"The output cannot be constrained so: {start.get_error().splitlines()[0][:200]}")
        return start


@dataclass(frozen=True)
class Grammar:
    """Only its source crosses the process boundary. The engine's loop compiles it there before it adds the request."""

    source: str = field(repr=False)  # in llguidance's Lark syntax
    lexicon: Lexicon | None = field(default=None, compare=False)
    start: "LLMatcher | None" = field(default=None, compare=False)  # once compiled; never advanced, only copied

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, (self.source,)


class Guide:
    """One output's place in its grammar. It follows the tokens alone, so a preemption doesn't disturb it."""

    def __init__(self, grammar: Grammar, ends: frozenset[int]) -> None:
        self.failed = False  # the grammar proved too complex, so the output must end in an error
        assert grammar.lexicon
        self._start = grammar.start or grammar.lexicon.compile(grammar.source).start
        self._known = len(grammar.lexicon.tokens)
        self._ends = list(ends)
        self._matcher: LLMatcher | None = None  # made late, so that a waiting request holds none
        self._taken = 0

    def banned(self, output: Sequence[int], vocab_size: int, *, may_end: bool) -> NDArray[np.bool_]:
        """The tokens that can't come next. It is never all of them: where nothing else can follow, an end does."""
        assert self._start
        matcher = self._matcher = self._matcher or self._start.deep_copy()
        for token in output[self._taken :]:
            matcher.consume_token(token)
        self._taken = len(output)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").view(np.bool_)
        self.failed = matcher.is_error()
        banned = np.ones(vocab_size, np.bool_)  # a model may pad its vocabulary beyond the tokenizer's
        banned[: self._known] = ~bits[: min(self._known, vocab_size)]
        banned[self._ends] = True
        if (may_end and bits[self._known]) or banned.all():
            banned[self._ends] = False
        return banned
