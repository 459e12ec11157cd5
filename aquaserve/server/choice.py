"""One choice of a reply: the engine's outputs become text, scores and a reason to finish."""

from dataclasses import dataclass
from itertools import accumulate

from aquaserve.engine.request import Logprob, Output
from aquaserve.server.detokenizer import Detokenizer, Vocabulary
from aquaserve.server.planner import Plan
from aquaserve.server.stop_strings import StopStrings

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


class Choice:
    def __init__(self, plan: Plan, index: int, vocabulary: Vocabulary) -> None:
        self.tokens = 0  # generated
        self.finish: str | None = None
        self._plan = plan
        self._index = index
        self._prompt, self._params = plan.choices[index]
        self._hidden = vocabulary.special if plan.skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(vocabulary)
        self._stops = StopStrings(plan.stops)
        self._offset = 0

    def push(self, output: Output) -> Delta:
        """Takes each of the request's outputs in turn, until `finish` is set."""
        first = self.tokens == 0
        echo, scores = self._begin(output) if first else ("", [])
        piece = ""
        if output.token is not None:
            self.tokens += 1
            scores.append(Score(output.token, output.logprob, self._offset))
            # The engine finishes with "stop" on an EOS or stop token, which is counted and scored but not shown.
            if output.finish != "stop" and output.token not in self._hidden:
                piece = self._detokenizer.push(output.token)
        if output.finish:
            piece += self._detokenizer.flush()
        self._offset += len(piece)
        text = self._stops.push(piece, armed=self.tokens > self._params.min_tokens)
        self.finish = "stop" if self._stops.found else output.finish
        if self.finish:
            text += self._stops.flush()
        scored = None if self._params.logprobs is None else scores
        return Delta(self._index, first, int(output.token is not None), echo + text, scored, self.finish)

    def _begin(self, output: Output) -> tuple[str, list[Score]]:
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
