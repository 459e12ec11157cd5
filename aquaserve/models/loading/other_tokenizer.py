"""Applies --tokenizer, which takes the tokenizer's files from another folder than the model's."""

import re
from pathlib import Path

from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.derived import derived_folder
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.loading import load_tokenizer

_TOKENIZER_FILES = re.compile(
    r"tokenizer.*|tekken\.json|vocab\.json|merges\.txt|added_tokens\.json|special_tokens_map\.json"
    r"|chat_template\..*|additional_chat_templates"
)


def with_tokenizer(folder: Path, other: Path, parent: Path) -> Path:
    """Returns a folder under `parent` that holds the model with the other's tokenizer, making it if need be."""
    size, vocab = load_tokenizer(other).vocab_size, read_spec(folder).vocab
    if size > vocab:
        raise UserError(f"--tokenizer has {size:,} tokens, but the model knows only {vocab:,}.")
    linked = {path.name: path for path in folder.iterdir() if not _TOKENIZER_FILES.fullmatch(path.name)}
    linked |= {path.name: path for path in other.iterdir() if _TOKENIZER_FILES.fullmatch(path.name)}
    return derived_folder("--tokenizer", parent, linked, {})
