"""Trial requests before a run, which warm the server up and find what it accepts and how it counts tokens."""

import logging
import random
from pathlib import Path

from aquaserve.bench.client import Client, Reply
from aquaserve.bench.load import as_call
from aquaserve.bench.prose import TokenCounter, sentence
from aquaserve.bench.workloads import Turn
from aquaserve.system.errors import UserError

log = logging.getLogger(__name__)


async def _send_trial(client: Client, text: str, chat: bool) -> Reply:
    call = as_call(Turn(({"role": "user", "content": text},), 2), chat)
    reply = await client.send(call)
    if reply.status in (400, 422) and "ignore_eos" in client.fields:
        del client.fields["ignore_eos"]
        client.chat_limit = "max_completion_tokens"
        if not (reply := await client.send(call)).error:
            log.warning("The server takes only OpenAI's own fields. Without ignore_eos, replies may end early.")
    if reply.error:
        raise UserError(f"A trial request to {client.root} failed. {reply.error}")
    return reply


async def probe(client: Client, chat: bool, rng: random.Random) -> TokenCounter:
    """Returns an estimate of tokens from characters. It subtracts two prompts' counts, to cancel the template."""
    short, long = sentence(rng), " ".join(sentence(rng) for _ in range(12))
    few, many = [(await _send_trial(client, text, chat)).prompt_tokens for text in (short, long)]
    if many <= few:
        raise UserError(f"The server's usage is wrong: {few} tokens for one sentence, and {many} for twelve.")
    each = (many - few) / (len(long) - len(short))
    return lambda text: each * len(text)


def load_token_counter(name: str) -> TokenCounter:
    """Returns an exact token counter, from a tokenizer.json, a folder that has one, or a model on the hub."""
    from tokenizers import Tokenizer

    path = Path(name).expanduser()
    try:
        file = path / "tokenizer.json" if path.is_dir() else path
        tokenizer = Tokenizer.from_file(str(file)) if path.exists() else Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"Can't load the tokenizer {name}: {' '.join(str(error).split())}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
