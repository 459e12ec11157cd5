"""Loads a model's tokenizer, for the server and for calibration."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from aquaserve.system.errors import UserError


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    try:
        pretrained = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # a damaged file raises anything from KeyError to a bare Exception
        cause = (
            " ".join(str(error).split())[:200] if (folder / "tokenizer.json").exists() else "it needs a tokenizer.json."
        )
        raise UserError(f"Cannot load the tokenizer in {folder}: {cause}") from None
    # Given a model's config and no vocabulary, transformers makes a tokenizer of special tokens alone.
    if not hasattr(pretrained, "backend_tokenizer") or len(pretrained) <= len(pretrained.added_tokens_decoder):
        raise UserError(f"Cannot load the tokenizer in {folder}: it needs a tokenizer.json.")
    return pretrained
