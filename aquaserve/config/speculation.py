"""The value of --speculative-config, in vLLM's words."""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aquaserve.config.values import json_object

MOST_DRAFT_TOKENS = 32
_LONGEST_NGRAM = 64
_USUAL_NGRAM = 5
_FIELDS = {"method", "model", "revision", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"}
_IGNORED = {"disable_by_batch_size", "disable_padded_drafter_batch", "enforce_eager", "max_model_len"}  # they tune vLLM


@dataclass(frozen=True)
class SpeculativeConfig:
    """How tokens are drafted: by a smaller model, or else by finding the text's last tokens earlier in it."""

    tokens: int  # the most in one draft
    ngrams: range = range(0)  # how many last tokens to look for
    model: str | None = None
    revision: str | None = None
    folder: Path | None = None  # where `locate_files` found that model

    def __str__(self) -> str:
        return f"up to {self.tokens} tokens a step, drafted by {self.model or 'looking them up in the text so far'}"


def _whole(fields: dict[str, Any], name: str, most: int, default: int | None = None) -> int:
    value = default if fields.get(name) is None else fields[name]
    if type(value) is not int or not 1 <= value <= most:
        raise ArgumentTypeError(f"{name} must be a whole number from 1 to {most}")
    return value


def speculative_config(text: str) -> SpeculativeConfig:
    fields = json_object(text)
    if fields.pop("draft_tensor_parallel_size", None) not in (None, 1):
        raise ArgumentTypeError("draft_tensor_parallel_size must be 1")
    model, revision = fields.get("model"), fields.get("revision")
    method = fields.get("method") or ("draft_model" if model not in ("ngram", "[ngram]") else "ngram")
    if method not in ("ngram", "draft_model"):
        raise ArgumentTypeError(f"the method {method!r} is not supported; ngram and draft_model are")
    if unknown := sorted(fields.keys() - _FIELDS - _IGNORED):
        raise ArgumentTypeError(f"{unknown[0]!r} is not supported; these are: {', '.join(sorted(_FIELDS))}")
    if method == "draft_model" and not (model and isinstance(model, str) and isinstance(revision, str | None)):
        raise ArgumentTypeError('give "method": "ngram", or the name of a draft "model"')
    tokens = _whole(fields, "num_speculative_tokens", MOST_DRAFT_TOKENS)
    if method == "draft_model":
        return SpeculativeConfig(tokens, model=model, revision=revision)
    either = fields.get("prompt_lookup_min") or fields.get("prompt_lookup_max") or _USUAL_NGRAM
    least, most = (_whole(fields, f"prompt_lookup_{end}", _LONGEST_NGRAM, either) for end in ("min", "max"))
    if least > most:
        raise ArgumentTypeError("prompt_lookup_min can't be more than prompt_lookup_max")
    return SpeculativeConfig(tokens, range(least, most + 1))
