"""Text and chats to tokens. Safe to call from several threads, and it releases the GIL while it encodes."""

import sys
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, normalizers

from aquaserve.system.errors import InvalidRequest, context_overflow
from aquaserve.tokenizer.chat_template import BREAK, ChatOptions, ChatTemplate
from aquaserve.tokenizer.detokenizer import Vocabulary
from aquaserve.tokenizer.loading import load_tokenizer

_PIECE = 1 << 14  # characters


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt."""

    tokens: tuple[int, ...]
    text: str | None = None  # as the client wrote it, if it sent text
    added: int = 0  # leading tokens, such as BOS, that the client didn't write


def check_bytes(text: bytes, most: int, param: str) -> None:
    if len(text) > most:
        raise InvalidRequest(f"At most {most} bytes are tokenized at once. Send the text in parts.", param)


class Tokenizer:
    """Encodes prompts and chats with a transformers tokenizer, and holds its vocabulary and chat template."""

    def __init__(
        self,
        pretrained: Any,
        chat_template: str | None = None,
        tool_parser: str | None = None,
        variables: dict[str, Any] | None = None,
    ) -> None:
        self.pretrained = pretrained
        self._backend = backend = pretrained.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        self.vocabulary = Vocabulary(backend)

        probe = backend.encode("a")
        self._prefix = tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

        controls = [token for token in backend.get_added_tokens_decoder().values() if token.special]
        own = [backend.normalizer] if backend.normalizer is not None else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
        backend.add_special_tokens(  # these would be matched after normalizing, when the break is gone
            [
                AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=True)
                for token in controls
                if token.normalized
            ]
        )

        spellings = [token.content for token in controls if len(token.content) > 1]
        self.template = ChatTemplate(pretrained, spellings, chat_template, tool_parser, variables)

    @classmethod
    def load(
        cls,
        folder: Path,
        chat_template: str | None = None,
        tool_parser: str | None = None,
        variables: dict[str, Any] | None = None,
    ) -> Self:
        return cls(load_tokenizer(folder), chat_template, tool_parser, variables)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.template.source)

    def encode(self, text: str, max_tokens: int, add_bos: bool = True) -> Prompt:
        """Tokenizes a completion's prompt. Control tokens in it are honoured, and BOS is never added twice."""
        tokens = self._encode(text, max_tokens, "prompt")
        prefix = self._prefix if add_bos and tokens and tokens[: len(self._prefix)] != self._prefix else ()
        return Prompt(prefix + tokens, text, len(prefix))

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        max_tokens: int,
        options: ChatOptions | None = None,
        max_bytes: int = sys.maxsize,
    ) -> Prompt:
        """Renders and tokenizes a chat. Only the template writes control tokens, BOS among them."""
        text = self.template.render(messages, variables, options or ChatOptions())
        check_bytes(text.encode(), max_bytes, "messages")
        return Prompt(self._encode(text, max_tokens, "messages"))

    def _encode(self, text: str, max_tokens: int, param: str) -> tuple[int, ...]:
        if self._is_far_too_long(text, max_tokens):
            raise context_overflow(max_tokens, f"the prompt has {len(text)} characters, which cannot fit", param)
        return tuple(self._ids(text))

    def _is_far_too_long(self, text: str, max_tokens: int) -> bool:
        """Whether a text surely can't fit. Counts in pieces, since tokenizing takes hundreds of bytes a token."""
        if len(text) > max_tokens * self.vocabulary.longest:
            return True
        if len(text) <= _PIECE or len(text.encode()) <= 4 * max_tokens:
            return False
        counts = (len(self._ids(text[start : start + _PIECE])) for start in range(0, len(text), _PIECE))
        return any(total > 2 * max_tokens for total in accumulate(counts))  # a cut adds a few tokens, never as many

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
