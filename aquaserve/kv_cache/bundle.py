"""A calibration's result, and its file. docs/formats.md describes the format."""

import hashlib
import json
import math
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from aquaserve.config.paging import HALF_PAGE
from aquaserve.kernels.layout import BAND, HOT_REACH, HOT_STEPS, MAX_WIDTH, Code, Heads, HotBasis, HotCode, LayerCode
from aquaserve.system.atomic import replacing
from aquaserve.system.errors import UserError

FORMAT_VERSION = 3
HALVES = ("keys", "values")
_KEY = "aquaserve_bundle"
_NAMED = ("model", "fingerprint", "method", "bits", "slices", "recent")
_CODE_TENSORS = ("mean", "predict", "analyse", "synthesize", "widths")


@dataclass(frozen=True)
class Loss:
    """The quality that one way of reading the cache loses against the exact cache, on held-out text."""

    kl: float  # nats a token
    perplexity_rise: float  # a fraction
    tokens: int
    context: int

    @property
    def nats(self) -> float:
        """What the limit is held against: the KL, or the rise in perplexity if chance can't explain it by the KL.

        On text that the model would write the two are equal, but a sample's perplexity is the noisier.
        """
        rise, noise = math.log1p(self.perplexity_rise), math.sqrt(2 * abs(self.kl) / self.tokens)
        return rise if rise > self.kl + 2 * noise else self.kl

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.4f}, perplexity {self.perplexity_rise:+.2%}, "
            f"over {self.tokens:,} held-out tokens at context {self.context:,}"
        )


@dataclass(frozen=True)
class HeadStatistics:
    """Per-head statistics of a layer's keys (before RoPE) or values. With the code's mean, they give other forms."""

    covariance: Tensor  # fp32 [J, D, D], over tokens that calibration may have weighted
    fisher: Tensor  # fp32 [J, D, D]: the second moment of the loss's gradient


@dataclass(frozen=True)
class Bundle:
    """Calibration's result for one model: the codes of both compressed forms, and their measured loss."""

    model: str  # its name, for messages
    fingerprint: str
    method: str
    bits: float  # of a record, as asked for
    codes: tuple[LayerCode, ...]  # group after group, for the layers that attend
    hot: tuple[HotCode, ...]  # their places are not set
    statistics: tuple[tuple[HeadStatistics, HeadStatistics], ...]  # for each layer, of its keys and of its values
    losses: dict[str, Loss] = field(default_factory=dict)  # by path: record, hot and rebuilt
    slices: int = 1  # that each of the model's layers is cut into by head. Each is coded as a layer of its own.
    recent: int = HALF_PAGE  # how far back from its own half page a query sees exactly, even into the page before

    @property
    def chains(self) -> list[int]:
        """How many layers each of its groups has. A group's first keys are predicted from nothing."""
        starts = [index for index, code in enumerate(self.codes) if not len(code.keys.predict)]
        return [(end - start) // self.slices for start, end in pairwise([*starts, len(self.codes)])]


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _tensors(bundle: Bundle) -> dict[str, Tensor]:
    tensors = {"grids": bundle.codes[0].keys.grids}
    for code, hot, statistics in zip(bundle.codes, bundle.hot, bundle.statistics, strict=True):
        for half, heads in zip(HALVES, statistics, strict=True):
            basis = getattr(hot, half)
            parts = {name: getattr(getattr(code, half), name) for name in _CODE_TENSORS} | vars(heads)
            parts |= {f"hot_{name}": value for name, value in vars(basis).items()}
            tensors |= {f"layers.{code.layer}.{half}.{name}": tensor for name, tensor in parts.items()}
    return {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()}


def bundle_digest(bundle: Bundle) -> str:
    """A hash that is equal only for bundles whose records mean the same. Pages on disk depend on it."""
    parts = [part for code in bundle.codes for part in (code.keys, code.values)]
    tensors = {f"{i}.{name}": getattr(part, name) for i, part in enumerate(parts) for name in _CODE_TENSORS}
    return _checksum(bundle.fingerprint, tensors | {"grids": parts[0].grids})


def unplaced_hot_code(layer: int, keys: HotBasis, values: HotBasis, mean: Tensor, reach: float = HOT_REACH) -> HotCode:
    return HotCode(layer, keys, values, mean, torch.zeros(len(keys.analyse), 2, dtype=torch.int32), reach=reach)


def save_bundle(bundle: Bundle, path: Path) -> None:
    """Writes a bundle atomically: `path` holds its old contents or the whole bundle, whatever happens."""
    tensors = _tensors(bundle)
    fields = {name: getattr(bundle, name) for name in _NAMED}
    losses = {form: asdict(loss) for form, loss in bundle.losses.items()}
    description = json.dumps({"version": FORMAT_VERSION, **fields, "layers": len(bundle.codes), "losses": losses})
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, draft):
            draft.touch()
            mode = draft.stat().st_mode  # by the user's umask, which safetensors ignores
            save_file(tensors, draft, {_KEY: description, "sha256": _checksum(description, tensors)})
            draft.chmod(mode)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Can't write the bundle to {path}: {getattr(error, 'strerror', None) or error}.") from None


def _from_version_1(fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Upgrades in place. Version 1 has one width for all the bands of a layer's keys, and one for its values."""
    fields.update(slices=1, recent=0)
    for name in [name for name in tensors if name.endswith("hot_width")]:
        heads, size, _ = tensors[name.replace("width", "analyse")].shape
        tensors[name + "s"] = torch.full((heads, size // BAND), int(tensors.pop(name)), dtype=torch.int32)


def _assemble(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Bundle:
    codes, hot, statistics, offset = [], [], [], 0
    reach = math.inf if fields["version"] == 1 else HOT_REACH  # as when its losses were measured
    for layer in range(fields["layers"]):
        parts, bases, heads = [], [], []
        for at in (f"layers.{layer}.{half}." for half in HALVES):
            found = {name: tensors[at + name] for name in _CODE_TENSORS}
            parts.append(Code(**found, grids=tensors["grids"], offset=offset))
            bases.append(HotBasis(*(tensors[f"{at}hot_{name}"] for name in ("widths", "analyse", "synthesize"))))
            heads.append(HeadStatistics(tensors[at + "covariance"], tensors[at + "fisher"]))
            offset += parts[-1].nbytes
        codes.append(LayerCode(layer, *parts))
        hot.append(unplaced_hot_code(layer, bases[0], bases[1], parts[1].mean, reach))
        statistics.append((heads[0], heads[1]))
    losses = {path: Loss(**loss) for path, loss in fields["losses"].items()}
    named = {name: fields[name] for name in _NAMED}
    return Bundle(**named, codes=tuple(codes), hot=tuple(hot), statistics=tuple(statistics), losses=losses)


def _well_formed(bundle: Bundle, chains: Sequence[int], heads: Heads) -> bool:
    """Whether the tensors have the shapes and dtypes that this model needs. The kernels don't check them."""
    if bundle.slices not in range(1, heads.kv + 1) or heads.kv % bundle.slices or bundle.recent not in (0, HALF_PAGE):
        return False
    heads = heads.sliced(bundle.slices)
    width, square = heads.width, ((heads.kv, heads.size, heads.size), torch.float16)
    for basis in (basis for code in bundle.hot for basis in (code.keys, code.values)):
        if any((m.shape, m.dtype) != square for m in (basis.analyse, basis.synthesize)):
            return False
        bands = (heads.kv, heads.size // BAND), torch.int32
        if (basis.widths.shape, basis.widths.dtype) != bands or set(basis.widths.flatten().tolist()) - set(HOT_STEPS):
            return False
    parts = [part for code in bundle.codes for part in (code.keys, code.values)]
    depths = [index for layers in bundle.chains for index in range(2 * layers * bundle.slices)]
    if len(depths) != len(parts) or bundle.chains not in (list(chains), [sum(chains)]):
        return False
    for index, part in zip(depths, parts, strict=True):
        n = len(part.widths) * part.grids.shape[1]
        keys_alone = index > 1 and index % 2 == 0 and len(part.predict) == width
        inputs = width if keys_alone else min(index, 2) * width
        shapes = [(width,), (inputs, width), (width, n), (n, width), (len(part.widths),)]
        dtypes = [torch.float32, torch.float16, torch.float16, torch.float16, torch.int32]
        tensors = [getattr(part, name) for name in _CODE_TENSORS]
        if [(t.shape, t.dtype) for t in tensors] != list(zip(shapes, dtypes, strict=True)) or n > width:
            return False
        if len(part.grids) != 2 ** (MAX_WIDTH + 1) or not ((part.widths >= 1) & (part.widths <= MAX_WIDTH)).all():
            return False
    return True


def load_bundle(path: Path, fingerprint: str, chains: Sequence[int], heads: Heads) -> Bundle:
    """Reads a bundle, and raises UserError unless it is for the model that the other arguments describe.

    `chains` are the numbers of layers in the model's groups. Before version 3, a bundle has one for all of them.
    """
    again = "Make a new one with `aquaserve calibrate`."
    damaged = f"The bundle {path} is damaged or cut short. {again}"
    if not path.is_file():
        raise UserError(f"There is no bundle at {path}: it {'is a folder' if path.is_dir() else 'does not exist'}.")
    try:
        path.open("rb").close()  # safetensors reports a file that it may not read as missing
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise UserError(f"{path} is a safetensors file, but not a calibration bundle.")
            fields = json.loads(metadata[_KEY])
            if fields["version"] > FORMAT_VERSION:
                raise UserError(
                    f"The bundle {path} has format version {fields['version']}, and this aquaserve reads up to "
                    f"{FORMAT_VERSION}. Upgrade aquaserve."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata.get("sha256") != _checksum(metadata[_KEY], tensors):
            raise UserError(damaged)
        if fields["version"] == 1:
            _from_version_1(fields, tensors)
        bundle = _assemble(fields, tensors)
        if bundle.fingerprint != fingerprint:
            raise UserError(f"The bundle {path} was made for another model's weights ({bundle.model}). {again}")
        if not _well_formed(bundle, chains, heads):
            raise UserError(f"The bundle {path} does not fit this model's shapes. {again}")
    except OSError as error:
        raise UserError(f"Can't read the bundle {path}: {error.strerror or error}.") from None
    except (SafetensorError, ValueError, LookupError, TypeError):
        raise UserError(damaged) from None
    return bundle
