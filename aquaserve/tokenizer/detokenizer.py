"""Tokens to text, one token at a time.

Each token stands for fixed bytes, so streaming is a table lookup and an incremental UTF-8 decoder: its cost doesn't
depend on the context, it holds back only the start of a character, and a stray byte becomes U+FFFD at once.
"""

import codecs
import json
import re
from typing import Any

import tokenizers

from aquaserve.system.errors import UserError

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards, in order.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    """The bytes of each token, for byte-level BPE and for SentencePiece-style tokenizers."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        steps = _steps(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else {}
        added = tokenizer.get_added_tokens_decoder()
        spellings = {id: spelling for spelling, id in tokenizer.get_vocab().items()}
        if steps.keys() == {"ByteLevel"}:
            self._bytes = {id: text.encode() if id in added else _byte_level(text) for id, text in spellings.items()}
        elif _is_sentencepiece(steps):
            self._bytes = {id: _sentencepiece(text, "ByteFallback" in steps) for id, text in spellings.items()}
        else:
            raise UserError(
                f"The tokenizer's decoder ({', '.join(steps) or 'none'}) is not supported: "
                "only byte-level BPE and SentencePiece-style tokenizers are."
            )
        self.special = frozenset(id for id, token in added.items() if token.special)
        self.added = {token.content: id for id, token in added.items()}  # the special ones, and tags such as <think>
        for ours, mistrals in (("<think>", "[THINK]"), ("</think>", "[/THINK]")):
            if mistrals in self.added:
                self.added.setdefault(ours, self.added[mistrals])
        self.size = max(self._bytes) + 1
        self.longest = max(map(len, self._bytes.values()))
        # SentencePiece puts a space before the first word, and decoding takes it off again.
        self.strips_first_space = (
            steps.get("Strip", {}).get("start", 0) > 0
            or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )

    def bytes_of(self, token: int) -> bytes:
        return self._bytes.get(token, b"")  # a model may pad its vocabulary beyond the tokenizer's

    def label(self, token: int) -> str:
        """The token's name in logprobs. Part of a character is spelled as bytes, so that names stay distinct."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Detokenizer:
    """Decodes one sequence's tokens into text incrementally."""

    def __init__(self, vocabulary: Vocabulary, verbatim: bool = False) -> None:
        """`verbatim` keeps a leading space, which constrained output, or the rest of a message, must not lose."""
        self._vocabulary = vocabulary
        self._utf8 = _Utf8Decoder("replace")
        self._strip_space = vocabulary.strips_first_space and not verbatim

    def push(self, token: int) -> str:
        """Adds a token, and returns the text that it completes."""
        data = self._vocabulary.bytes_of(token)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Ends the text. Returns U+FFFD if it stops inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)


def _steps(decoder: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {step["type"]: step for step in decoder.get("decoders", [decoder])}


def _is_sentencepiece(steps: dict[str, dict[str, Any]]) -> bool:
    replace = steps.get("Replace", {})
    spaces = steps.get("Metaspace", {}).get("replacement") == "▁" or (
        replace.get("pattern") == {"String": "▁"} and replace["content"] == " "
    )
    return spaces and steps.keys() <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


def _byte_level(spelling: str) -> bytes:
    try:
        return spelling.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:
        return spelling.encode()


def _sentencepiece(spelling: str, byte_fallback: bool) -> bytes:
    if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
        return bytes.fromhex(byte[1])
    return spelling.replace("▁", " ").encode()
