"""Has a model write text to be fitted on, so that no data set is needed."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from aquaserve.calibration.progress import stage
from aquaserve.calibration.sizes import AT_ONCE, PIECE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.loading import load_tokenizer
from aquaserve.worker.request import Request, SamplingParams

# A cache is only as good as its calibration is broad, so these span genres, subjects and languages.
OPENINGS = (
    "The river that runs through the old capital",
    "import json\nimport sys\n\n\ndef",
    "Theorem. Let p be a prime",
    "El año pasado, el gobierno",
    "She had not meant to open the letter",
    "#include <stdio.h>\n\nstatic int",
    "Born in 1911 to a family of",
    "Die Geschichte der Stadt",
    "Shares fell sharply on Tuesday after",
    "export async function",
    "Photosynthesis begins when",
    '[{"order": 48213, "customer":',
    "The band's second album, released in",
    "class Cache:\n    def __init__(self",
    "A train leaves at 9:40 and travels",
    "在过去的十年里，",
    "The battle ended on 14 March, when",
    "SELECT c.name, SUM(",
    "Patients who received the drug",
    "Le musée a ouvert ses portes",
    "## Configuration\n\nTo change the",
    "In the 1998 season, the club",
    "| Country | Capital | Population |\n",
    "The court held that the",
)
QUESTIONS = (
    "Explain how vaccines train the immune system.",
    "Write a Python function that merges overlapping intervals, with tests.",
    "What is 17% of 2,340? Show your steps.",
    "Plan three days in Lisbon on a small budget.",
    "Write a short story about a lighthouse keeper.",
    "Traduis en anglais : « Il pleut depuis trois jours. »",
    "Compare TCP and UDP in a table.",
    "My account number is 5821-9047. Draft an email to close it.",
)
STEMS = ("The", "According to", "Born in", "The history of", "In {year},")  # each is followed by a random word


def _genres(tokenizer: PreTrainedTokenizerBase, count: int) -> list[list[int]]:
    def chat(question: str) -> list[int]:
        if not tokenizer.chat_template:
            return tokenizer(f"Question: {question}\nAnswer:").input_ids
        turn = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        return tokenizer(text, add_special_tokens=False).input_ids

    plain, each = [tokenizer(text).input_ids for text in OPENINGS], len(OPENINGS) // len(QUESTIONS)
    mixed = [ids for i, question in enumerate(QUESTIONS) for ids in (*plain[i * each : (i + 1) * each], chat(question))]
    return [mixed[i % len(mixed)] for i in range(count)]


def _subjects(tokenizer: PreTrainedTokenizerBase, count: int) -> list[list[int]]:
    texts = tokenizer.batch_decode([[i] for i in range(len(tokenizer))], clean_up_tokenization_spaces=False)
    tokens = (text.strip() for text in texts)
    words, rng = (
        sorted({text for text in tokens if len(text) > 3 and text.isalpha() and text.istitle()}),
        random.Random(0),
    )
    stems = (rng.choice(STEMS).format(year=rng.randrange(1900, 2000)) for _ in range(count))
    return [tokenizer(f"{stem} {rng.choice(words)}" if words else stem).input_ids for stem in stems]


class Style(NamedTuple):
    """A kind of text for the model to write."""

    openings: Callable[[PreTrainedTokenizerBase, int], list[list[int]]]  # as many as are asked for
    piece: int  # tokens written from one opening. Left to go on, small models repeat themselves.
    temperature: float
    top_p: float


ESSAYS = Style(_genres, PIECE, 0.9, 0.98)  # long enough to refer back
SKETCHES = Style(_subjects, PIECE // 4, 1.0, 1.0)  # four times as many subjects in as much text, and rarer words


def _requests(
    tokenizer: PreTrainedTokenizerBase, style: Style, rows: int, context: int, seed: int, ids: Iterator[int]
) -> list[Request]:
    """One for each piece of so many rows."""
    piece, requests = min(style.piece, context), []
    for i, opening in enumerate(style.openings(tokenizer, rows * -(-context // piece))):
        prompt = tuple(opening[-(piece // 2) :] or [0])
        wanted = piece - len(prompt)
        params = SamplingParams(
            wanted, temperature=style.temperature, top_p=style.top_p, seed=(seed << 32) + i, min_tokens=wanted
        )
        requests.append(Request(next(ids), prompt, params))
    return requests


def write(model: ModelConfig, rows: Mapping[Style, int], context: int, seed: int) -> Tensor:
    """Has the model write so many rows in each style. Returns token ids, int32 [rows, context], style after style."""
    tokenizer, ids, longest = (
        load_tokenizer(model.path),
        itertools.count(),
        min(max(style.piece for style in rows), context),
    )
    pieces = {style: _requests(tokenizer, style, rows[style], context, seed, ids) for style in rows}
    # The longest go first, so that the batch stays full to the end.
    requests = [request for style in sorted(rows, key=lambda style: -style.piece) for request in pieces[style]]
    config = EngineConfig(
        max_model_len=longest,
        max_num_seqs=min(sum(rows.values()) * -(-context // longest), AT_ONCE),
        max_num_batched_tokens=PIECE,
        gpu_memory_utilization=1,  # with no prefix caching it takes only what it can use
        enable_prefix_caching=False,
    )
    texts = {request.id: list(request.prompt) for request in requests}
    tokens = sum(request.params.max_tokens for request in requests)
    with closing(load_model(model)) as loaded, stage("text", tokens) as advance:
        for output in Engine(loaded, config).run(requests):
            if output.token is None:
                raise UserError(output.error)
            texts[output.id].append(output.token)
            advance()
    # Of a style's n rows, row r takes pieces r, r + n, …, so that rows begin with different kinds of text.
    written = [
        [token for request in own[row :: rows[style]] for token in texts[request.id]][:context]
        for style, own in pieces.items()
        for row in range(rows[style])
    ]
    return torch.tensor(written, dtype=torch.int32)
