"""Keeps each finished stage of a calibration, so that one that is killed resumes from there."""

import contextlib
import fcntl
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from aquaserve.calibration.loss import MODES
from aquaserve.config.settings import ModelConfig
from aquaserve.kv_cache.bundle import Bundle, Loss, save_bundle
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.model import open_bundle
from aquaserve.system.atomic import replacing
from aquaserve.system.errors import UserError
from aquaserve.system.version import __version__

log = logging.getLogger("aquaserve")


class Workspace:
    """The results of finished stages, by name. With no folder it keeps nothing.

    A result is found only by a calibration with the same inputs. One that can't be saved or read is computed again.
    """

    def __init__(self, folder: Path | None = None, key: str = "") -> None:
        self._folder, self._key = folder, key

    def given(self, inputs: bytes) -> "Workspace":
        """The same folder, for results that also depend on these inputs."""
        return Workspace(self._folder, hashlib.sha256(self._key.encode() + inputs).hexdigest()[:16])

    def _path(self, name: str) -> Path | None:
        return self._folder and self._folder / f"{name}-{self._key}.safetensors"

    def load_tensors(self, name: str) -> dict[str, Tensor] | None:
        if path := self._path(name):
            with contextlib.suppress(OSError, SafetensorError):
                tensors = load_file(path)
                log.info("Resuming calibration after its %s stage.", name)
                return tensors
        return None

    def save_tensors(self, name: str, **tensors: Tensor) -> None:
        if path := self._path(name):
            with _optional(), replacing(path, draft := path.with_suffix(".tmp")):
                save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, draft)

    def load_bundle(self, name: str, model: ModelConfig) -> Bundle | None:
        if path := self._path(name):
            with contextlib.suppress(UserError):
                bundle = open_bundle(path, model)
                log.info("Resuming calibration after its fit stage.")
                return bundle
        return None

    def save_bundle(self, name: str, bundle: Bundle) -> None:
        if path := self._path(name):
            with _optional():
                save_bundle(bundle, path)

    def load_losses(self, fit: str) -> dict[str, Loss]:
        saved = self.given(fit.encode()).load_tensors("loss") or {}
        rows = {path: saved[path].tolist() for path in MODES if path in saved}
        return {path: Loss(kl, rise, int(tokens), int(context)) for path, (kl, rise, tokens, context) in rows.items()}

    def save_losses(self, fit: str, losses: Mapping[str, Loss]) -> None:
        rows = {path: torch.tensor(astuple(loss), dtype=torch.float64) for path, loss in losses.items()}
        self.given(fit.encode()).save_tensors("loss", **rows)


NO_WORKSPACE = Workspace()


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, UserError) as error:
        log.warning("A stage of calibration could not be saved, so a restart would repeat it: %s", error)


@contextlib.contextmanager
def open_workspace(bundle: Path, model: ModelConfig) -> Iterator[Workspace]:
    """The workspace beside a bundle's path, which one process holds at a time. It is removed once the block succeeds.

    Raises UserError if no bundle could be written there, so that minutes of work aren't lost at the end.
    """
    if bundle.is_dir():
        raise UserError(f"Can't write the bundle to {bundle}: it is a folder.")
    folder = bundle.with_name(f".{bundle.name}.partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=bundle.parent).close()
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise UserError(f"Can't write the bundle to {bundle}: {error.strerror}.") from None
    with lock:
        with contextlib.suppress(OSError):  # a file system with no locks only risks doing the work twice
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Another process is making this bundle. Waiting for it.")
                fcntl.flock(lock, fcntl.LOCK_EX)
                folder.mkdir(exist_ok=True)
        inputs = f"{__version__} {Checkpoint(model.path).fingerprint()} {model.dtype}".encode()
        yield Workspace(folder).given(inputs + (model.path / "config.json").read_bytes())
        shutil.rmtree(folder, ignore_errors=True)
