"""Text and chats to tokens. Safe to call from several threads, and it releases the GIL while it encodes."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

from aquaserve.engine.request import InvalidRequest
from aquaserve.errors import UserError
from aquaserve.server.detokenizer import Vocabulary

# Two Unicode noncharacters. Put inside a control token, they keep the tokenizer from matching it; our normalizer,
# which runs after that matching, deletes them, so the token's spelling is encoded as any other text is.
_BREAK = "\ufdd0\ufdef"


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    text: str | None = None  # as the client wrote it, if it sent text
    added: int = 0  # leading tokens, such as BOS, that the client didn't write


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self._backend = backend = pretrained.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        self.vocabulary = Vocabulary(backend)

        probe = backend.encode("a")
        self._prefix = tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

        controls = [token for token in backend.get_added_tokens_decoder().values() if token.special]
        self._controls = [token.content for token in controls if len(token.content) > 1]
        own = [backend.normalizer] if backend.normalizer is not None else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        backend.add_special_tokens(  # these would be matched after normalizing, when the break is gone
            [
                AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=True)
                for token in controls
                if token.normalized
            ]
        )

        templates = pretrained.chat_template
        self._template: str | None = templates.get("default") if isinstance(templates, dict) else templates
        # Names that would steer the renderer, or replace what the operator chose, instead of being variables.
        self._reserved = {
            *inspect.signature(pretrained.apply_chat_template).parameters,
            *pretrained.SPECIAL_TOKENS_ATTRIBUTES,
            *("self", "messages", "conversations", "raise_exception", "strftime_now", "namespace", "range", "dict"),
        }

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            pretrained = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # a damaged file raises anything from KeyError to a bare Exception
            raise UserError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())[:200]}") from None
        # Given a model's config and no vocabulary, transformers makes a tokenizer of special tokens alone.
        if not hasattr(pretrained, "backend_tokenizer") or len(pretrained) <= len(pretrained.added_tokens_decoder):
            raise UserError(f"Cannot load the tokenizer in {folder}: it needs a tokenizer.json.")
        return cls(pretrained)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    def encode(self, text: str, max_tokens: int, add_bos: bool = True) -> Prompt:
        """A completion's prompt. Control tokens in it are tokens, and one that starts with BOS gets no second."""
        tokens = self._encode(text, max_tokens, "prompt")
        prefix = self._prefix if add_bos and tokens and tokens[: len(self._prefix)] != self._prefix else ()
        return Prompt(prefix + tokens, text, len(prefix))

    def encode_chat(self, messages: list[dict[str, str]], variables: dict[str, Any], max_tokens: int) -> Prompt:
        """Only the template writes control tokens, BOS among them."""
        if not self._template:
            raise InvalidRequest("This model has no chat template. Use /v1/completions.", "messages")
        if reserved := self._reserved & variables.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        if "'developer'" not in self._template and '"developer"' not in self._template:
            messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
        try:
            text = self._pretrained.apply_chat_template(
                self._as_text(messages),
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
                **self._as_text(variables),
            )
        except Exception as error:  # a template is a program, and these are its inputs
            raise InvalidRequest(f"The chat template refused the messages: {str(error)[:200]}", "messages") from None
        return Prompt(self._encode(text, max_tokens, "messages"))

    def _encode(self, text: str, max_tokens: int, param: str) -> tuple[int, ...]:
        if len(text) > max_tokens * self.vocabulary.longest:  # spares seconds of tokenizing
            raise InvalidRequest(
                f"This model's maximum context length is {max_tokens} tokens, "
                f"but the prompt has {len(text)} characters, which cannot fit.",
                param,
            )
        return tuple(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _as_text(self, value: Any) -> Any:
        """A JSON value with a break in every control token that it spells."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        if isinstance(value, str):
            for control in self._controls:
                while control in value:  # twice, if it overlaps itself
                    value = value.replace(control, control[0] + _BREAK + control[1:])
        return value
