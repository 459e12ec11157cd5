"""Reads a config's `quantization_config`, and refuses by name what can't be loaded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from aquaserve.kernels.quantized import SMALLEST_GROUP, Grid
from aquaserve.kv_cache.bundle import Loss
from aquaserve.system.errors import UserError

OWN_METHOD = "aquaserve"  # the `quant_method` of a model that --quantization made
SUPPORTED = "These are supported: FP8, compressed-tensors, AWQ, GPTQ and MXFP4."
# What each value of --quantization makes: a grid, and how many weights share a scale. 0 is a whole row.
AT_LOAD = {"fp8": (Grid.FP8, 0), "int8": (Grid.INT8, 64), "int4": (Grid.INT4, 32)}

_GRIDS = {("int", 8): Grid.INT8, ("int", 4): Grid.INT4, ("float", 8): Grid.FP8, ("float", 4): Grid.FP4}
_COMPRESSED = {"mixed-precision", "mxfp8-quantized"} | {
    f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack")
}


@dataclass(frozen=True)
class Scheme:
    """How a model's weights are quantized. Each tensor's own form is read from the tensors beside it."""

    method: str  # its `quant_method`, or a value of --quantization
    grid: Grid  # of most of its linear layers
    group: int = 0  # and how many of their inputs share a scale. 0 is all.
    blocks: tuple[int, ...] = ()  # every number of inputs or outputs that the config says share a scale
    zeros: bool = False
    fp8_inputs: bool = False
    zeros_less_one: bool = False  # GPTQ's first format stores them so
    ignored: tuple[str, ...] = ()  # patterns of the modules that are left in 16 bits
    at_load: bool = False  # we round each weight that is not stored quantized
    loss: Loss | None = None  # against the 16-bit weights, if we have them

    @property
    def bits(self) -> float:
        """Per weight, as it is held."""
        return self.grid.bits + (16 * (1 + self.zeros) / self.group if self.group else 0)

    def __str__(self) -> str:
        source = "" if self.method == self.grid.name.lower() else f" from {self.method}"
        return f"{self.grid.name.lower()}{source}, {f'in groups of {self.group}' if self.group else 'scaled by output'}"


def at_load(method: str, loss: Loss | None = None) -> Scheme:
    grid, group = AT_LOAD[method]
    return Scheme(
        method, grid, group, (group, AT_LOAD["int8"][1]), fp8_inputs=grid == Grid.FP8, at_load=True, loss=loss
    )


def _refuse(what: str) -> NoReturn:
    raise UserError(f"Weights quantized {what} are not supported. {SUPPORTED}")


def _grid(kind: str, bits: int) -> Grid:
    if (kind, bits) not in _GRIDS:
        _refuse(f"to {kind}{bits}")
    return _GRIDS[kind, bits]


def _group(size: int | None) -> int:
    if (size := max(size or 0, 0)) % SMALLEST_GROUP:
        _refuse(f"in groups of {size}, which is not a multiple of {SMALLEST_GROUP},")
    return size


def _patterns(fields: Mapping[str, Any]) -> tuple[str, ...]:
    names = [name for key in ("ignore", "ignored_layers", "modules_to_not_convert") for name in fields.get(key) or ()]
    return tuple(
        name[3:] if name.startswith("re:") else ".*" + re.escape(name).replace(r"\*", ".*") + r"(\.|$)"
        for name in names
    )


def _compressed_tensors(fields: Mapping[str, Any]) -> Scheme:
    groups = [one for one in (fields.get("config_groups") or {}).values() if one.get("weights")]
    if fields.get("transform_config"):
        _refuse("with rotations (transform_config)")
    if (sparse := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"and stored sparse, as {sparse},")
    for form in (fields.get("format"), *(one.get("format") for one in groups)):
        if form and form not in _COMPRESSED:
            _refuse(f"by compressed-tensors in the format {form!r}")
    if not groups:
        raise UserError("The quantization_config quantizes no weights. Remove it from config.json.")
    weights = [one["weights"] for one in groups]
    grids = [_grid(one.get("type", "int"), one.get("num_bits", 8)) for one in weights]
    shapes = [one.get("block_structure") or (1, one.get("group_size")) for one in weights]
    sizes = [_group(columns) for _, columns in shapes]
    fp8_inputs = all((one.get("input_activations") or {}).get("type") == "float" for one in groups)
    blocks, zeros = (*sizes, *(rows for rows, _ in shapes)), not weights[0].get("symmetric", True)
    return Scheme("compressed-tensors", grids[0], sizes[0], blocks, zeros, fp8_inputs, ignored=_patterns(fields))


def _read(fields: Mapping[str, Any]) -> Scheme:
    method, ignored = str(fields.get("quant_method") or "").lower(), _patterns(fields)
    if method == OWN_METHOD:
        return at_load(fields["method"], Loss(**fields["loss"]) if fields.get("loss") else None)
    if method == "compressed-tensors":
        return _compressed_tensors(fields)
    if method in ("fp8", "fbgemm_fp8"):
        rows, columns = fields.get("weight_block_size") or (1, 0)
        return Scheme(method, Grid.FP8, _group(columns), (rows, columns), fp8_inputs=True, ignored=ignored)
    if method == "mxfp4":
        return Scheme(method, Grid.FP4, 32, (32,), ignored=ignored)
    if method not in ("awq", "gptq"):
        _refuse(f"by {method or ('bitsandbytes' if 'load_in_4bit' in fields else 'a method with no quant_method')}")
    grid, group = _grid("int", fields.get("bits", 4)), _group(fields.get("group_size", 128))
    form = str(fields.get("checkpoint_format") or fields.get("format") or method).lower()
    if method == "awq":
        form = str(fields.get("version") or "gemm").lower()
        if form != "gemm" or grid != Grid.INT4:
            _refuse(f"by AWQ in its {form} layout, to {grid.bits} bits,")
        return Scheme(method, grid, group, (group,), zeros=True, ignored=ignored)
    if (
        form not in ("gptq", "gptq_v2")
        or fields.get("is_marlin_format")
        or fields.get("pack_dtype", "int32") != "int32"
    ):
        _refuse(f"by GPTQ and repacked (format {form}, pack_dtype {fields.get('pack_dtype', 'int32')})")
    if extra := next((key for key in ("rotation", "adapter") if fields.get(key)), None):
        _refuse(f"by GPTQ with {extra!r}")
    overrides = [one for one in (fields.get("dynamic") or {}).values() if one]
    for one in overrides:
        _grid("int", one.get("bits", 4))
    blocks = group, *(_group(one.get("group_size")) for one in overrides)
    return Scheme(
        method, grid, group, blocks, not fields.get("sym", True), zeros_less_one=form == "gptq", ignored=ignored
    )


def read_scheme(fields: object) -> Scheme | None:
    """The scheme of a `quantization_config`, if there is one. Raises UserError."""
    if not fields:
        return None
    try:
        return _read(fields)  # type: ignore[arg-type]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"The quantization_config can't be read: {type(error).__name__}: {error}.") from None


def scheme_for(stored: Scheme | None, asked: str | None) -> Scheme | None:
    """What --quantization makes of a checkpoint. Raises UserError if they contradict each other."""
    if not asked:
        return stored
    if not stored:
        if asked not in AT_LOAD:
            ours = ", ".join(AT_LOAD)
            raise UserError(f"--quantization is {asked}, but the model is not quantized. At load it can be {ours}.")
        return at_load(asked)
    if asked not in (stored.method, stored.grid.name.lower()) and not (
        asked == "moe_wna16" and stored.method in ("awq", "gptq")
    ):
        raise UserError(f"--quantization is {asked}, but the model is already quantized: {stored}. Leave the flag out.")
    return stored
