"""Finds a model's folder, downloading it if need be."""

import difflib
import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from aquaserve.config.settings import NO_MODEL, ModelConfig
from aquaserve.models.loading.checkpoint import SINGLE_FILE, Checkpoint, weight_files
from aquaserve.models.loading.configs import MODELOPT_CONFIG, read_spec
from aquaserve.models.loading.other_tokenizer import with_tokenizer
from aquaserve.models.loading.overrides import with_overrides
from aquaserve.models.quantization.scheme import scheme_for
from aquaserve.system.cache_folder import cache_folder
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

_SMALL_FILES = re.compile(r"[^/]*\.(json|jinja|txt|model)|additional_chat_templates/[^/]*\.jinja")
_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"
_GGUF = "GGUF is not supported: name the original model, with --quantization int8 or int4."
_WHOLE = ".whole"  # ends the name of our own reference


class Hub(NamedTuple):
    """How to use the hub. What is None is as its own variables say."""

    cache_dir: Path | None = None
    token: str | None = None

    @property
    def cache(self) -> Path:
        return (self.cache_dir or Path(constants.HF_HUB_CACHE)).absolute()

    def fetch(self, name: str, file: str, revision: str | None) -> Path:
        return Path(hf_hub_download(name, file, revision=revision, cache_dir=self.cache, token=self.token))


_USUAL_HUB = Hub()


def locate_model(config: ModelConfig, *, weights: bool = True) -> ModelConfig:
    """Sets the config's folder, with its overrides applied, and refuses a model that we can't run."""
    if not config.model:
        raise UserError(NO_MODEL)
    name, overrides, hub = str(config.model), config.hf_overrides, Hub(config.download_dir, config.hf_token)
    if weights and (config.quantization or config.tensor_parallel_size > 1):  # so that a refusal costs no download
        locate_model(config, weights=False)
    revision, tokenizer = config.revision, None
    if weights and (config.tokenizer not in (None, name) or config.tokenizer_revision):
        tokenizer = _locate_tokenizer(config.tokenizer or name, config.tokenizer_revision, hub)
    folder = locate(name, revision, hub, check=not overrides) if weights else locate_config(name, revision, hub)
    if overrides:
        folder = with_overrides(folder, overrides, cache_folder() / "models")
    try:
        spec = replace(read_spec(folder), whole_experts=config.enable_expert_parallel)
        scheme_for(spec.quantization, config.quantization)
        spec.check_workers(config.tensor_parallel_size)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:  # transformers checks only some fields
        source = "--hf-overrides" if overrides else folder / "config.json"
        raise UserError(f"{source} has a value that can't be used: {error}") from None
    return replace(config, folder=with_tokenizer(folder, tokenizer, cache_folder() / "models") if tokenizer else folder)


def _locate_tokenizer(name: str, revision: str | None, hub: Hub) -> Path:
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder).resolve()
    with _hub_errors_as_user_errors(name, revision, hub, "tokenizer_config.json"):
        snapshot = hub.fetch(name, "tokenizer_config.json", revision).parent
        try:
            _download(name, snapshot, hub, weights=False)
        except errors.LocalEntryNotFoundError:
            if not _has_tokenizer(snapshot):
                raise
    return snapshot


def locate(name: str, revision: str | None = None, hub: Hub = _USUAL_HUB, *, check: bool = True) -> Path:
    """The folder of a model that is named by its path or on the hub. With no network, a cached one is used.

    With `check`, a model that we can't run is refused before its weights are fetched.
    """
    folder = locate_config(name, revision, hub)
    if os.path.isdir(os.path.expanduser(name)):
        return folder
    if check:
        read_spec(folder)
    try:
        with _hub_errors_as_user_errors(name, revision, hub):
            _download(name, folder, hub)
    except UserError:
        # Another program may have cached all that we need, and not all that we ask for.
        if not (cached := next(filter(_is_usable, (folder, *_snapshots(name, revision, hub, _WHOLE))), None)):
            raise
        if not constants.HF_HUB_OFFLINE or cached != folder:
            log.warning("Using the cached copy of %s at %s, since the hub could not be used.", name, cached.name[:8])
        return cached
    _remember_if_whole(name, revision, hub)
    return folder


def _download(name: str, snapshot: Path, hub: Hub, *, weights: bool = True) -> None:
    """Completes a snapshot, whose folder is named for its commit. Weights are the shards that its index names."""
    if constants.HF_HUB_OFFLINE:
        raise errors.LocalEntryNotFoundError(name)
    try:
        siblings = (
            HfApi(token=hub.token)
            .model_info(name, revision=snapshot.name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            .siblings
        )
    except errors.HfHubHTTPError:
        raise
    except Exception as error:  # the hub can't be reached
        raise errors.LocalEntryNotFoundError(name) from error
    files, fetch = {file.rfilename for file in siblings or ()}, partial(hub.fetch, name, revision=snapshot.name)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, filter(_SMALL_FILES.fullmatch, files)))
        if not weights:
            return
        if MODELOPT_CONFIG in files:
            read_spec(snapshot)  # which refuses it
        if any(file.endswith(".gguf") for file in files) and not any(file.endswith(".safetensors") for file in files):
            raise UserError(f"{name} has its weights only as GGUF. {_GGUF}")
        list(pool.map(fetch, files & ({SINGLE_FILE} if SINGLE_FILE in files else weight_files(snapshot))))


def _reference(name: str, revision: str | None, hub: Hub, suffix: str = "") -> Path:
    """The file in which the hub's cache keeps the commit of a branch or tag."""
    repository = hub.cache / repo_folder_name(repo_id=name, repo_type="model")
    return repository / "refs" / f"{revision or 'main'}{suffix}"


def _snapshots(name: str, revision: str | None, hub: Hub, suffix: str = "") -> list[Path]:
    """The snapshot that a reference points to, if there is one."""
    try:
        return [
            _reference(name, None, hub).parents[1] / "snapshots" / _reference(name, revision, hub, suffix).read_text()
        ]
    except (OSError, ValueError):
        return []


def _remember_if_whole(name: str, revision: str | None, hub: Hub) -> None:
    """Notes a revision's last whole snapshot. Asking for any one file moves its own reference to the newest commit."""
    for snapshot in filter(_is_usable, _snapshots(name, revision, hub)):
        with suppress(OSError):  # a cache may be read-only
            _reference(name, revision, hub, _WHOLE).write_text(snapshot.name)


def locate_config(name: str, revision: str | None = None, hub: Hub = _USUAL_HUB) -> Path:
    """A folder that has the model's config.json, and perhaps nothing else."""
    folder = os.path.expanduser(name)
    if os.path.isdir(folder):
        if revision:
            log.warning("--revision has no effect, since %s is a folder.", name)
        return Path(folder).resolve()
    if re.search(r"\.gguf$|-gguf(:\w+)?$", name, re.IGNORECASE):
        raise UserError(_GGUF)
    if os.path.exists(folder):
        raise UserError(f"{name} is a file. Give the model's folder, which holds config.json and safetensors files.")
    with _hub_errors_as_user_errors(name, revision, hub):
        _remember_if_whole(name, revision, hub)
        return hub.fetch(name, "config.json", revision).parent


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


def _is_usable(folder: Path) -> bool:
    try:
        return _has_tokenizer(folder) and (folder / "config.json").exists() and len(Checkpoint(folder)) > 0
    except UserError:
        return False


@contextmanager
def _hub_errors_as_user_errors(name: str, revision: str | None, hub: Hub, file: str = "config.json") -> Iterator[None]:
    """Turns the hub client's exceptions into one-line UserErrors, and silences its warnings at each retry."""
    theirs = logging.getLogger("huggingface_hub")
    level = theirs.level
    theirs.setLevel(logging.ERROR if level == logging.WARNING else level)  # another level is the user's choice
    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        advice = _suggestion(name, hub) or " If it is private, set HF_TOKEN."
        raise UserError(f"{name} is neither a folder nor a model on the hub.{advice}") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no branch, tag or commit named {revision}.") from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(f"{name} has no {file}. GGUF files and LoRA adapters are not supported.") from None
    except errors.LocalEntryNotFoundError:
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "could not be fetched from the hub"
        wanted = f"{name} at {revision}" if revision else name
        raise UserError(
            f"{wanted} is not a folder, is not wholly cached, and {cause}.{_suggestion(name, hub)}"
        ) from None
    except Exception as error:  # the hub's HTTP client and its Xet client each have kinds of their own
        raise UserError(f"Can't download {name}: {' '.join(str(error).split()) or type(error).__name__}") from None
    finally:
        theirs.setLevel(level)


def _suggestion(name: str, hub: Hub) -> str:
    """A sentence that suggests a cached model with nearly this name, or an empty string."""
    snapshots = hub.cache.glob("models--*/snapshots")
    cached = {path.parent.name.removeprefix("models--").replace("--", "/") for path in snapshots} - {name}
    near = difflib.get_close_matches(name, cached, 1, cutoff=0.85)
    return f" Did you mean {near[0]}?" if near else ""
