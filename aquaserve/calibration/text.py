"""Tokens to calibrate on: the model's own writing, or the user's file."""

from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.engine.model import load_model
from aquaserve.engine.request import Request, SamplingParams
from aquaserve.errors import UserError
from aquaserve.models.families import read_spec
from aquaserve.models.tokenizer import load_tokenizer
from aquaserve.user_files import read_corpus

CONTEXT = 2048
PIECE = 512  # tokens written from one opening. Left to go on, small models repeat themselves.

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


def file_rows(path: Path, folder: Path, context: int, tokens: int) -> list[list[int]]:
    """The file's first `tokens` tokens, in rows of `context`, each begun as the tokenizer begins a text."""
    tokenizer, text = load_tokenizer(folder), read_corpus(path)
    start = [i for i in tokenizer("a").input_ids[:1] if i == tokenizer.bos_token_id]
    size = 8 * tokens + 64  # characters. Tokenizing the whole of a huge file would take minutes.
    while len(ids := tokenizer(text[:size], add_special_tokens=False, verbose=False).input_ids) < tokens + 64:
        if size >= len(text):
            break
        size *= 2
    step = max(context - len(start), 1)
    rows = [start + ids[i : i + step] for i in range(0, len(ids), step)][: -(-tokens // context)]
    rows[-1] = rows[-1][: tokens - context * (len(rows) - 1)]
    return rows


def _openings(tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    def chat(question: str) -> list[int]:
        if not tokenizer.chat_template:
            return tokenizer(f"Question: {question}\nAnswer:").input_ids
        turn = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        return tokenizer(text, add_special_tokens=False).input_ids

    plain, each = [tokenizer(text).input_ids for text in OPENINGS], len(OPENINGS) // len(QUESTIONS)
    return [ids for i, question in enumerate(QUESTIONS) for ids in (*plain[i * each : (i + 1) * each], chat(question))]


def _write(model: ModelConfig, rows: int, context: int, seed: int) -> Tensor:
    openings, piece = _openings(load_tokenizer(model.path)), min(PIECE, context)
    count = rows * -(-context // piece)
    engine = Engine(load_model(model), EngineConfig(max_model_len=piece, prefix_caching=False))
    texts = [openings[i % len(openings)][-(piece // 2) :] or [0] for i in range(count)]
    requests = []
    for i, text in enumerate(texts):
        wanted = piece - len(text)
        params = SamplingParams(wanted, temperature=0.9, top_p=0.98, seed=(seed << 32) + i, min_tokens=wanted)
        requests.append(Request(i, tuple(text), params))
    with tqdm(desc="Writing text", total=sum(r.params.max_tokens for r in requests), unit=" tokens") as progress:
        for output in engine.run(requests):
            if output.token is None:
                raise UserError(output.error)
            texts[output.id].append(output.token)
            progress.update()
    # Row r takes pieces r, r + rows, …, so that rows begin with different kinds of text.
    return torch.tensor(texts, dtype=torch.int32).view(-1, rows, piece).transpose(0, 1).flatten(1)[:, :context]


def sample_tokens(model: ModelConfig, tokens: int, data: Path | None = None, seed: int = 0) -> Tensor:
    """int32 [rows, length]: at least `tokens` tokens. A file that is shorter gives what it has, in two rows or more."""
    context = min(CONTEXT, read_spec(model.path).max_length, tokens)
    rows = -(-tokens // context)
    if data is None:
        return _write(model, rows, context, seed).contiguous()
    found = file_rows(data, model.path, context, rows * context)
    whole = [row for row in found if len(row) == context]
    if len(whole) < min(rows, 2):
        have = sum(map(len, found))
        raise UserError(f"{data} has {have:,} tokens. It needs {2 * context:,} at the least, and ideally {tokens:,}.")
    return torch.tensor(whole, dtype=torch.int32)
