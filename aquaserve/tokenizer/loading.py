"""Loads a model's tokenizer, for the server and for calibration."""

import json
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from aquaserve.system.errors import UserError
from aquaserve.system.user_files import refuse_lfs_pointer


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    file = folder / "tokenizer.json"
    refuse_lfs_pointer(file)
    try:
        own = Tokenizer.from_file(str(file)) if file.exists() else None
        byte_level = bool(own and own.decoder and json.loads(own.decoder.__getstate__())["type"] == "ByteLevel")
        # Some of Mistral's byte-level tokenizers were published with another's regex. The fix would ruin any other.
        options = {"fix_mistral_regex": byte_level} if _family(folder) in ("mistral", "ministral", "mistral3") else {}
        pretrained = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False, **options)
        if not pretrained.chat_template and (processors := folder / "chat_template.json").exists():  # a vision model's
            pretrained.chat_template = json.loads(processors.read_bytes())["chat_template"]
    except Exception as error:  # a damaged file raises anything from KeyError to a bare Exception
        cause = " ".join(str(error).split())[:200] if file.exists() else "it needs a tokenizer.json."
        raise UserError(f"Cannot load the tokenizer in {folder}: {cause}") from None
    # Given a model's config and no vocabulary, transformers makes a tokenizer of special tokens alone.
    if not hasattr(pretrained, "backend_tokenizer") or len(pretrained) <= len(pretrained.added_tokens_decoder):
        raise UserError(f"Cannot load the tokenizer in {folder}: it needs a tokenizer.json.")
    if own and byte_level and not getattr(pretrained.backend_tokenizer, "fix_mistral_regex", False):
        # transformers keeps only the file's vocabulary, in the pipeline of the class that the config names. Makers
        # often name one that doesn't fit, since its earlier releases used the whole file.
        for part in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(pretrained.backend_tokenizer, part, getattr(own, part))
    return pretrained


def _family(folder: Path) -> object:
    config = folder / "config.json"
    return json.loads(config.read_bytes()).get("model_type") if config.exists() else None
