"""Finds a model's folder, downloading it if need be."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError

from aquaserve.errors import UserError
from aquaserve.models.families import read_spec

_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


def locate(name: str) -> Path:
    """A folder, or a hub name. With no network, a model that is cached is used as it is."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists():
        raise UserError(f"{name} is a file. Give the model's folder, which holds config.json and safetensors files.")
    try:
        read_spec(Path(hf_hub_download(name, "config.json")).parent)  # refuse before fetching gigabytes
        return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise UserError(f"{name} is neither a folder nor a model on the hub. If it is private, set HF_TOKEN.") from None
    except LocalEntryNotFoundError:
        raise UserError(f"{name} is not a folder, is not cached, and could not be fetched from the hub.") from None
    except OSError as error:
        raise UserError(f"Can't download {name}: {' '.join(str(error).split())}") from None
