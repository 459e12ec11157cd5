"""A model's tensors, read one at a time from safetensors files."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from itertools import filterfalse
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from aquaserve.models.loading.configs import read_json
from aquaserve.system.errors import UserError
from aquaserve.system.user_files import refuse_lfs_pointer

_SAMPLES = 256  # values of each tensor that go into a fingerprint
_READ_WHILE_OPEN = 32 << 20  # bytes. Opening a file parses its header, which is long if it has many small experts.
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ROUNDING = "aquaserve-quantization.txt"  # in a folder whose weights are rounded as they are loaded, it says how
_VISION = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector)\.")


def _text_name(name: str) -> str:
    """A tensor's name as it would be if its text model were not inside a vision model."""
    return re.sub(r"^model\.language_model\.(model\.)?", "model.", name).removeprefix("language_model.")


def weight_files(folder: Path) -> set[str]:
    """The names of a model's weights: one file, or the shards that its index lists."""
    index = folder / INDEX
    if (folder / SINGLE_FILE).exists() or not index.exists():
        return {SINGLE_FILE}
    places = read_json(index).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise UserError(f"The weight_map in {index} does not map tensors to files.")
    return set(places.values())


class Checkpoint(Mapping[str, Tensor]):
    """A model's tensors by name. A file stays open only for a few small ones, so memory goes when they do.

    Of a vision model it has the text model's alone.
    """

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, tuple[Path, str]] = {}  # with the name that the tensor has there
        self.shapes: dict[str, list[int]] = {}
        self.itemsizes: dict[str, int] = {}  # of the tensors that are not floats of 16 bits or more
        self._folder = folder
        self._open: tuple[Path, Any, int] | None = None  # a file, its handle, and the bytes read by that
        for file in (folder / name for name in sorted(weight_files(folder))):
            if not file.is_file() and any(folder.glob("*.gguf")):
                raise UserError(f"{folder} has its weights as GGUF, which is not supported.")
            if not file.is_file():
                raise UserError(f"{file} is missing. Weights must be in safetensors files.")
            try:
                with safe_open(file, "pt") as opened:
                    for stored in filterfalse(_VISION.match, opened.keys()):
                        self._files[name := _text_name(stored)] = file, stored
                        self.shapes[name] = (part := opened.get_slice(stored)).get_shape()
                        if (dtype := part.get_dtype()) not in ("BF16", "F16", "F32", "F64"):
                            self.itemsizes[name] = 4 if dtype == "I32" else 1
            except (SafetensorError, OSError) as error:
                refuse_lfs_pointer(file)
                raise UserError(f"{file} is damaged or cut short: {error}") from None

    def __getitem__(self, name: str) -> Tensor:
        (file, stored), last = self._files[name], self._open
        _, opened, read = last if last and last[0] == file else (file, safe_open(file, "pt"), 0)
        tensor = opened.get_tensor(stored)
        self._open = (file, opened, read + tensor.nbytes) if read + tensor.nbytes < _READ_WHILE_OPEN else None
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def fingerprint(self) -> str:
        """A hash of samples of the weights, which is the same however they are sharded. Stored bundles depend on it.

        Training changes nearly every value of a tensor, so a sample of each tensor shows it.
        """
        digest = hashlib.sha256()
        if (rounding := self._folder / ROUNDING).exists():
            digest.update(rounding.read_bytes())
        for name in sorted(self):
            tensor = self[name]
            flat = tensor.flatten()
            middle = len(flat) // 2
            digest.update(f"{name} {list(tensor.shape)}".encode())
            for part in (flat[:_SAMPLES], flat[middle : middle + _SAMPLES]):
                digest.update(part.float().numpy().tobytes())
        return digest.hexdigest()
