"""A task is a list of questions, each with its own way of marking an answer."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from aquaserve.frontend.input_processor import encode_chat
from aquaserve.frontend.request import Chat
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.tokenizer import Tokenizer


class Question(NamedTuple):
    """A prompt's tokens, and what is to be made of the greedy answer."""

    prompt: tuple[int, ...]
    max_tokens: int
    mark: Callable[[str], float] | None  # from 0 to 1; None if no answer is known to be right


class Task(NamedTuple):
    """Questions whose marks are averaged."""

    name: str
    questions: list[Question]


def plain_prompt(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    return tokenizer.encode(text, sys.maxsize).tokens


def asked(tokenizer: Tokenizer, text: str, cue: str = "") -> tuple[int, ...]:
    """`text` as a user's turn if the model has a chat template, and then `cue` as the start of the answer."""
    if not tokenizer.has_chat_template:
        return plain_prompt(tokenizer, f"{text}\n\n{cue or 'Answer:'}")
    messages = [{"role": "user", "content": text}, *[{"role": "assistant", "content": cue}] * bool(cue)]
    return encode_chat(
        tokenizer, Chat(messages=messages, add_generation_prompt=not cue, continue_final_message=bool(cue))
    ).tokens


def longest_within(room: int, prompt_of: Callable[[int], tuple[int, ...]], most: int, what: str) -> tuple[int, ...]:
    """A prompt of a size up to `most` that fits `room` tokens and nearly fills them. Length grows about with size."""
    if len(prompt := prompt_of(most)) <= room:
        return prompt
    if (least := len(prompt_of(0))) > room:
        raise UserError(f"{what} needs a --context that is at least {least - room:,} tokens longer.")
    while len(prompt) > room:
        most = most * (room - least) // (len(prompt) - least)
        prompt = prompt_of(most)
    return prompt
