"""Reads a quantized weight from the tensors that each format stores it as.

A format may also store scales for activations and for the KV cache. Those are not read: a back end scales activations
as they come, and the cache has codes of its own.
"""

import re
from collections.abc import Callable, Container

import torch
from torch import Tensor

from aquaserve.kernels.quantized import Grid, QuantizedWeight, split_nibbles
from aquaserve.models.quantization.part import PackedCodes, StoredWeight
from aquaserve.models.quantization.scheme import Scheme
from aquaserve.system.errors import UserError

UNREAD = re.compile(r".*[._]((input|output|activation|[qkv]|kv|prob)(_global)?_(scale|zero_point)|input_scale_ub)")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word


def _fields(words: Tensor, bits: int) -> Tensor:
    """Cuts int32 [..., n] into uint8 fields, the lowest first."""
    if words.dtype != torch.int32 or bits not in (4, 8):
        raise ValueError(f"it has {bits}-bit fields in {words.dtype}")
    found = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return split_nibbles(found) if bits == 4 else found


def _along_inputs(words: Tensor, grid: Grid, inputs: int = 0) -> PackedCodes:
    return PackedCodes(words, lambda some: _fields(some, grid.bits), (1, 32 // grid.bits), inputs)


def _scales(stored: Tensor) -> Tensor:
    """fp32 scales. A byte is a power of two, as in the MX formats."""
    return torch.exp2(stored.float() - 127) if stored.dtype == torch.uint8 else stored.float()


class Formats:
    """Finds and reads the quantized form of a weight, by the name that it would have in 16 bits."""

    def __init__(
        self, names: Container[str], read: Callable[[str], Tensor], scheme: Scheme, dtype: torch.dtype
    ) -> None:
        self._names, self._read, self._scheme, self._dtype = names, read, scheme, dtype

    def _reader(self, name: str) -> Callable[[str], StoredWeight] | None:
        if name.endswith(".weight") and f"{name.removesuffix('weight')}qweight" in self._names:
            return self._awq if self._scheme.method == "awq" else self._gptq
        readers = {"_packed": self._packed, "_blocks": self._mxfp4, "_scale": self._bytes, "_scale_inv": self._bytes}
        return next((reader for suffix, reader in readers.items() if name + suffix in self._names), None)

    def __contains__(self, name: str) -> bool:
        return self._reader(name) is not None

    def __getitem__(self, name: str) -> StoredWeight:
        reader = self._reader(name)
        assert reader
        try:
            weight = reader(name)
        except (ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
            raise UserError(f"{name} is not stored as {self._scheme.method} has it: {error}.") from None
        if not weight.described.scales.isfinite().all():
            raise UserError(f"The scales of {name} are not finite.")
        return weight

    def _optional(self, name: str) -> Tensor | None:
        return self._read(name) if name in self._names else None

    def _block(self, size: int, count: int) -> int:
        """How many of `size` rows or columns share each of `count` scales."""
        for block in (size, 1, *self._scheme.blocks):
            if block and -(-size // block) == count:
                return block
        raise ValueError(f"{count} scales for {size} weights fit no size of group in the config")

    def _assemble(
        self, grid: Grid, codes: PackedCodes, scales: Tensor, zeros: Tensor | None, groups: Tensor | None = None
    ) -> StoredWeight:
        """`scales` and `zeros` are by tensor, output, group or block. `groups` gives each input's, if not in order."""
        *experts, outputs, inputs = codes.shape
        codes.unpack(codes.words[..., :1, :1])  # which refuses words of the wrong type

        def by_output(x: Tensor) -> Tensor:
            x = x.reshape(*experts, -1, 1) if x.dim() < len(codes.shape) else x
            return x.repeat_interleave(self._block(outputs, x.shape[-2]), -2)[..., :outputs, :]

        scales, zeros = by_output(scales), by_output(zeros.float()) if zeros is not None and zeros.any() else None
        group, order = self._block(inputs, scales.shape[-1]), None
        if scales.shape[:-1] != codes.shape[:-1] or (zeros is not None and zeros.shape != scales.shape) or group == 1:
            raise ValueError(f"its scales or zero points don't suit weights of shape {list(codes.shape)}")
        if groups is not None and groups.min() >= 0 and not groups.long().equal(plain := torch.arange(inputs) // group):
            if not groups.long().sort().values.equal(plain):
                raise ValueError("its g_idx has groups of unequal sizes")
            order = groups.argsort(stable=True).int()
        unread, fp8_inputs = torch.empty(codes.shape, dtype=torch.uint8, device="meta"), self._scheme.fp8_inputs
        return StoredWeight(
            QuantizedWeight(grid, unread, scales, group, self._dtype, zeros, order, 0, fp8_inputs), codes
        )

    def _bytes(self, name: str) -> StoredWeight:
        """FP8 or int8, as they are. Despite its name, a `_scale_inv` multiplies them too."""
        codes = self._read(name)
        if codes.dtype not in (torch.int8, torch.float8_e4m3fn):
            raise ValueError(f"it holds {codes.dtype}")
        scales = self._read(f"{name}_scale" if f"{name}_scale" in self._names else f"{name}_scale_inv")
        zeros, groups = self._optional(f"{name}_zero_point"), self._optional(f"{name}_g_idx")
        grid, flip = (Grid.INT8, 128) if codes.dtype == torch.int8 else (Grid.FP8, 0)
        zeros = None if zeros is None else zeros.float()
        packed = PackedCodes(codes.view(torch.uint8), lambda words: words ^ flip)
        return self._assemble(grid, packed, _scales(scales), zeros, groups)

    def _packed(self, name: str) -> StoredWeight:
        """compressed-tensors' integers in int32, or its FP4 in bytes."""
        packed, scales = self._read(f"{name}_packed"), _scales(self._read(f"{name}_scale"))
        if packed.dtype == torch.uint8:
            if (whole := self._optional(f"{name}_global_scale")) is not None:
                scales = scales / whole.float().reshape(*scales.shape[:-2], 1, 1)
            return self._assemble(Grid.FP4, PackedCodes(packed, split_nibbles, (1, 2)), scales, None)
        outputs, inputs = self._read(f"{name}_shape").tolist()[-2:]
        bits = 32 * packed.shape[-1] // inputs
        grid, zeros = Grid.INT8 if bits >= 8 else Grid.INT4, self._optional(f"{name}_zero_point")
        if packed.shape[-1] != -(-inputs * grid.bits // 32):
            raise ValueError(f"{packed.shape[-1]} words hold {inputs} inputs")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = grid.values(_fields(zeros.mT, grid.bits).mT[..., :outputs, :])
        codes = _along_inputs(packed, grid, inputs)
        return self._assemble(grid, codes, scales, zeros, self._optional(f"{name}_g_idx"))

    def _mxfp4(self, name: str) -> StoredWeight:
        """gpt-oss's experts. Unlike its 16-bit ones, they have their outputs first."""
        codes = PackedCodes(self._read(f"{name}_blocks").flatten(-2), split_nibbles, (1, 2))
        return self._assemble(Grid.FP4, codes, _scales(self._read(f"{name}_scales")), None)

    def _awq(self, name: str) -> StoredWeight:
        """Inputs come first, and a word holds eight outputs."""
        module = name.removesuffix(".weight")

        def unpack(words: Tensor) -> Tensor:
            return _fields(words.T, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

        codes = PackedCodes(self._read(f"{module}.qweight").T, unpack, (8, 1))
        zeros = unpack(self._read(f"{module}.qzeros").T)
        return self._assemble(Grid.INT4, codes, self._read(f"{module}.scales").float().T, Grid.INT4.values(zeros))

    def _gptq(self, name: str) -> StoredWeight:
        """Inputs come first. A word of weights holds several inputs, and one of zero points several outputs."""
        module = name.removesuffix(".weight")
        words, zeros, scales = (self._read(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        grid = Grid.INT8 if 4 * zeros.shape[1] == scales.shape[1] else Grid.INT4
        if self._scheme.zeros_less_one:  # a whole word at a time, since a zero point of 0 borrowed from the next
            zeros = zeros + (0x01010101 if grid == Grid.INT8 else 0x11111111)
        codes, zeros = _along_inputs(words.T, grid), grid.values(_fields(zeros, grid.bits)).T
        return self._assemble(grid, codes, scales.float().T, zeros, self._optional(f"{module}.g_idx"))
