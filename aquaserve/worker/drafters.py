"""Guesses at a sequence's next tokens: from its own text, or by a smaller model. A wrong guess costs only time."""

from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch

from aquaserve.config.paging import pages_for
from aquaserve.kernels.transfer import Uploads
from aquaserve.kv_cache.block_pool import BlockPool, RequestPages
from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.layout import Span
from aquaserve.models.decoder import Decoder

Wanted = Mapping[
    Hashable, tuple[list[int], int]
]  # for each sequence its tokens, which only grow, and how many to guess


class Drafter(Protocol):
    """A source of guesses. It remembers each sequence that it is asked about, until told to forget it."""

    catching_up: bool  # its last call also read a prompt, and so took longer than guessing does

    def propose(self, wanted: Wanted) -> Mapping[Hashable, list[int]]: ...

    def forget(self, sequence: Hashable) -> None: ...


class NgramDrafter:
    """Finds a text's last tokens earlier in it, and guesses that the same ones follow."""

    catching_up = False

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._texts: dict[Hashable, bytearray] = {}
        self._distances: dict[Hashable, int] = {}  # how far back each last copied from

    def propose(self, wanted: Wanted) -> dict[Hashable, list[int]]:
        found = {}
        for sequence, (tokens, count) in wanted.items():
            text = self._texts.setdefault(sequence, bytearray())
            text += array("i", tokens[len(text) // 4 :]).tobytes()
            size, distance = self._sizes[0], self._distances.get(sequence, 0)
            # A copy that is under way goes on, though its last tokens may also occur somewhere nearer.
            if not distance or tokens[-size:] != tokens[-size - distance : -distance]:
                distance = self._distances[sequence] = self._nearest_match(text)
            if distance:
                found[sequence] = [tokens[i % distance - distance] for i in range(count)]
        return found

    def _nearest_match(self, text: bytearray) -> int:
        """How many tokens back the longest of the text's endings last occurred, or 0."""
        distance, end = 0, len(text) - 4
        for size in self._sizes:
            ending = text[-4 * size :]
            while (at := text.rfind(ending, 0, end)) % 4 and at > 0:  # it straddles tokens
                end = at + len(ending) - 1
            if at < 0:
                break
            distance, end = (len(text) - at) // 4 - size, at + len(ending)
        return distance

    def forget(self, sequence: Hashable) -> None:
        self._texts.pop(sequence, None)
        self._distances.pop(sequence, None)


@dataclass
class _Drafted:
    """What a draft model's cache holds of one sequence."""

    held: list[RequestPages]
    known: int = 0  # of its tokens
    guessed: list[int] = field(default_factory=list)  # and the guesses that were computed after those


class ModelDrafter:
    """Decodes greedily with a smaller model, on an exact cache of its own. A text that doesn't fit gets no guess."""

    def __init__(self, decoder: Decoder, cache: KVCache, tokens: int, vocab: int) -> None:
        """A pass takes up to so many `tokens`. `vocab` is the size of the larger model's vocabulary."""
        self._decoder, self._cache, self._pool, self._vocab = decoder, cache, BlockPool(cache.layout), vocab
        self._ids = torch.zeros(tokens, dtype=torch.int32, device=decoder.ops.device)
        self._last_rows = torch.zeros_like(self._ids)
        self._layers = decoder.ops.record_step(lambda ids: decoder.forward(ids, cache), self._ids)
        self._sequences: dict[Hashable, _Drafted] = {}
        self.catching_up = False

    def propose(self, wanted: Wanted) -> dict[Hashable, list[int]]:
        pieces, counts, room = {}, {}, len(self._ids) - len(wanted)
        for sequence, (tokens, count) in wanted.items():
            if one := self._reserve(sequence, len(tokens) + count):
                while one.guessed and one.known < len(tokens) - 1 and one.guessed.pop(0) == tokens[one.known]:
                    one.known += 1
                start = min(one.known, len(tokens) - 1)
                end = min(len(tokens), start + 1 + room)  # a long prompt is read over several calls
                pieces[sequence], room = (start, tokens[start:end]), room - (end - start - 1)
                one.known, one.guessed, counts[sequence] = end, [], count if end == len(tokens) else 0
        self.catching_up = any(len(ids) > 2 + counts[sequence] for sequence, (_, ids) in pieces.items())
        found: dict[Hashable, list[int]] = {sequence: [] for sequence, count in counts.items() if count}
        while pieces:
            guesses, pieces = zip(pieces, self._next_tokens(pieces), strict=True), {}
            for sequence, guess in ((sequence, guess) for sequence, guess in guesses if sequence in found):
                found[sequence].append(guess)
                if len(found[sequence]) < counts[sequence]:
                    one = self._sequences[sequence]
                    pieces[sequence] = one.known + len(one.guessed), [guess]
                    one.guessed.append(guess)
        return found

    def _reserve(self, sequence: Hashable, length: int) -> _Drafted | None:
        groups, pages = range(len(self._cache.layout.groups)), pages_for(length)
        one = self._sequences.setdefault(sequence, _Drafted([RequestPages(group) for group in groups]))
        pages = max(pages, len(one.held[0].pages))
        cost = sum(self._pool.cost(held, (), pages, hot=False) for held in one.held)
        if length > self._cache.layout.max_length or cost > self._pool.available:
            self.forget(sequence)
            return None
        for held in one.held:
            self._pool.extend(held, pages, hot=False)
        self._pool.taken.clear()
        return one

    def _next_tokens(self, pieces: Mapping[Hashable, tuple[int, list[int]]]) -> list[int]:
        """Computes each sequence's tokens from a position on, and returns the likeliest to follow them."""
        spans, uploads, last = [], Uploads(), self._decoder.spec.vocab - 1
        for sequence, (start, ids) in pieces.items():
            tables = tuple(held.block_table(hot=False) for held in self._sequences[sequence].held)
            spans.append(Span(start, start + len(ids), tables))
        rows = self._cache.prepare(spans, uploads).rows
        uploads.add(self._ids, [min(token, last) for _, ids in pieces.values() for token in ids])
        uploads.add(self._last_rows, [row - 1 for row in rows[1:]])
        uploads.send()
        hidden = self._layers(rows[-1]).index_select(0, self._last_rows[: len(spans)])
        return self._decoder.logits(hidden)[:, : self._vocab].argmax(1).tolist()

    def forget(self, sequence: Hashable) -> None:
        for held in one.held if (one := self._sequences.pop(sequence, None)) else ():
            self._pool.release(held)
