"""One choice of a reply: the engine's outputs become text, scores and a reason to finish."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from aquaserve.frontend.input_processor import Plan
from aquaserve.frontend.stop_strings import StopStrings
from aquaserve.tokenizer.detokenizer import Detokenizer, Vocabulary
from aquaserve.tokenizer.reasoning import CLOSE, GAP, OPEN, Thinking
from aquaserve.tokenizer.tool_calls import CallDelta, CallReader
from aquaserve.worker.request import EngineOutput, Logprob

_UTF8_TAIL = 4  # tokens that cover any character left open at a prompt's end


@dataclass(frozen=True, slots=True)
class Score:
    token: int
    logprob: Logprob | None  # None for a prompt's first token
    offset: int  # where the token's text starts in the choice's


@dataclass(frozen=True, slots=True)
class Delta:
    index: int
    first: bool
    generated: int  # tokens
    text: str
    scores: list[Score] | None  # None unless logprobs were asked for
    finish: str | None
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


class Choice:
    def __init__(self, plan: Plan, index: int, vocabulary: Vocabulary) -> None:
        self.tokens = 0  # generated
        self.finish: str | None = None
        self._plan = plan
        self._index = index
        self._prompt, self._params = plan.choices[index]
        self._hidden = vocabulary.special if plan.skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(vocabulary, verbatim=bool(plan.constraint))
        self._stops = StopStrings(plan.stops)
        self._offset = 0
        self._thinking = plan.thinking
        self._gap = 0  # how many newlines may yet be dropped, after a tag
        self._blank = True  # the text so far is only white space
        self._calls = CallReader(plan.calling) if plan.calling else None
        self._tags = {} if plan.thinking is Thinking.NO else {vocabulary.added[tag]: tag for tag in (OPEN, CLOSE)}
        if plan.calling:  # the reader needs them, special or not
            format = plan.calling.format
            self._hidden -= {vocabulary.added.get(tag) for tag in (*format.openers, format.closer)}

    @property
    def held(self) -> int:
        """How many tokens it is known to have had in the cache. The last one drawn is never computed."""
        return len(self._prompt.tokens) + max(self.tokens - 1, 0) if self.tokens or self.finish else 0

    def push(self, output: EngineOutput) -> Delta:
        """Takes each of the request's outputs in turn, until `finish` is set."""
        first = self.tokens == 0
        echo, scores = self._begin(output) if first else ("", [])
        piece = ""
        tag = "" if output.finish == "stop" else self._tag(output.token)
        if output.token is not None:
            self.tokens += 1
            scores.append(Score(output.token, output.logprob, self._offset))
            # The engine finishes with "stop" on an EOS or stop token, which is counted and scored but not shown.
            if output.finish != "stop" and (tag or output.token not in self._hidden):
                piece = self._detokenizer.push(output.token)
        if output.finish:
            piece += self._detokenizer.flush()
        self._offset += len(piece)
        text = self._stops.push(piece, armed=self.tokens > self._params.min_tokens)
        self.finish = "stop" if self._stops.found else output.finish
        if self.finish or tag:
            text += self._stops.flush()
        reasoning, text = self._split(text if self._stops.found else text.removesuffix(tag), tag)
        text, calls = self._read_calls(self._calls, text) if self._calls else (text, [])
        scored = None if self._params.logprobs is None else scores
        generated = int(output.token is not None)
        return Delta(self._index, first, generated, echo + text, scored, self.finish, reasoning, calls)

    def _tag(self, token: int | None) -> str:
        """The tag that this token is, if it opens or closes the thought here."""
        tag = "" if token is None or self._thinking is Thinking.NO else self._tags.get(token, "")
        return tag if (self._blank if tag == OPEN else self._thinking is Thinking.YES) else ""

    def _split(self, text: str, tag: str) -> tuple[str, str]:
        """The text as reasoning or as content. The tag, if there is one, came after it."""
        while self._gap and text:
            text, self._gap = (text[1:], self._gap - 1) if text[0] == "\n" else (text, 0)
        self._blank = self._blank and not text.strip()
        thought = self._thinking is Thinking.YES
        if tag:
            self._thinking, self._gap = (Thinking.YES, 1) if tag == OPEN else (Thinking.NO, len(GAP))
        return (text if self._plan.include_reasoning else "", "") if thought else ("", text)

    def _read_calls(self, reader: CallReader, text: str) -> tuple[str, list[CallDelta]]:
        content, calls = reader.push(text)
        if self.finish or reader.done:
            content += reader.flush()
            cut = reader.cut_short or (self.finish == "length" and not reader.done)
            self.finish = "length" if cut else "tool_calls" if reader.calls else self.finish
        return content, calls

    def _begin(self, output: EngineOutput) -> tuple[str, list[Score]]:
        """The prompt's echo and its scores. A completion's text goes on from its prompt's, and a chat's starts anew."""
        prompt = self._prompt
        if not self._plan.echo:
            if not self._plan.chat:
                for token in prompt.tokens[-_UTF8_TAIL:]:
                    self._detokenizer.push(token)
            return "", []
        pieces = [""] * prompt.added + [self._detokenizer.push(token) for token in prompt.tokens[prompt.added :]]
        text = "".join(pieces) if prompt.text is None else prompt.text
        self._offset = len(text)
        if self._params.prompt_logprobs is None:
            return text, []
        logprobs = (None, *(output.prompt_logprobs or ()))
        offsets = accumulate(map(len, pieces[:-1]), initial=0)
        return text, [
            Score(token, logprob, min(offset, len(text)))
            for token, logprob, offset in zip(prompt.tokens, logprobs, offsets, strict=True)
        ]
