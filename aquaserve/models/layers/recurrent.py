"""A recurrent layer's projections, convolution and gated norm: Mamba-2, or the gated delta rule."""

from collections.abc import Callable

import torch
from torch import Tensor

from aquaserve.kernels.layout import TAPS, Activation, Matrix, Product, Recurrence, RecurrentWeights
from aquaserve.models.layers.context import Context
from aquaserve.models.layers.weights import Weights
from aquaserve.models.spec import ModelSpec


class RecurrentMixer:
    """A recurrent layer, up to its output projection, `out`."""

    def __init__(self, index: int, spec: ModelSpec, shape: Recurrence, weights: Weights) -> None:
        self.index, self.shape, self.ops, self.eps = index, shape, weights.backend, spec.eps
        at = f"model.layers.{index}.{'linear_attn' if shape.delta_rule else 'mamba'}"
        heads, channels, values = shape.heads, shape.channels, shape.widths[2]
        self.widths = [channels, values, heads * (1 + shape.delta_rule)]  # the last two gate the output and the state
        self.gate_projection: Matrix | None = None
        if not shape.delta_rule:
            self.projection = weights.matrix({f"{at}.in_proj": sum(self.widths)}, spec.hidden, arrange=self._from_mamba)
        else:
            self._load_delta_projections(at, spec, weights)

        taps = weights.fp32(f"{at}.conv1d.weight", (channels, 1, TAPS))[:, 0]
        rate, step_bias = weights.fp32(f"{at}.A_log", (heads,)).exp(), weights.fp32(f"{at}.dt_bias", (heads,))
        has_bias = f"{at}.conv1d.bias" in weights
        bias = weights.fp32(f"{at}.conv1d.bias", (channels,)) if has_bias else taps.new_zeros(channels)
        if shape.delta_rule:
            skip = torch.zeros_like(rate)
        else:
            taps, bias, skip = self._from_xbc(taps), self._from_xbc(bias), weights.fp32(f"{at}.D", (heads,))
        self.weights = RecurrentWeights(taps.T.contiguous(), bias, rate, step_bias, skip)
        self.gain = weights.gain(f"{at}.norm", shape.value_size if shape.delta_rule else values, offset=False)
        self.out = weights.matrix({f"{at}.out_proj": spec.hidden}, values)

    def _from_xbc(self, rows: Tensor) -> Tensor:
        """Mamba's x, B and C are values, keys and queries."""
        return torch.cat(rows.split(self.shape.widths[::-1])[::-1])

    def _from_mamba(self, rows: Tensor) -> Tensor:
        channels, values, heads = self.widths
        z, xbc, steps = rows.split([values, channels, heads])
        return torch.cat([self._from_xbc(xbc), z, steps])

    def _load_delta_projections(self, at: str, spec: ModelSpec, weights: Weights) -> None:
        """The state's gates are a product of their own in a quantized model, where they mostly stay in 16 bits."""
        (channels, values, _), heads = self.widths, self.shape.heads
        interleaved = f"{at}.in_proj_qkvz.weight" in weights
        wide = {"qkvz": channels + values} if interleaved else {"qkv": channels, "z": values}
        narrow = {"ba": 2 * heads} if interleaved else {"a": heads, "b": heads}

        def load(parts: dict[str, int], arrange: Callable[[Tensor], Tensor]) -> Matrix:
            names = {f"{at}.in_proj_{name}": outputs for name, outputs in parts.items()}
            return weights.matrix(names, spec.hidden, arrange=arrange if interleaved else None)

        def from_both(rows: Tensor) -> Tensor:
            return torch.cat([self._from_qkvz(rows[: channels + values]), self._from_ba(rows[channels + values :])])

        if spec.quantization:
            self.projection, self.gate_projection = load(wide, self._from_qkvz), load(narrow, self._from_ba)
        else:
            self.projection = load(wide | narrow, from_both)

    def _from_qkvz(self, rows: Tensor) -> Tensor:
        """Qwen3-Next has each key head's q, k, v and z together."""
        shape = self.shape
        sizes = [width // shape.key_heads for width in (*shape.widths, shape.widths[2])]
        return torch.cat([part.flatten(0, 1) for part in rows.unflatten(0, (shape.key_heads, -1)).split(sizes, 1)])

    def _from_ba(self, rows: Tensor) -> Tensor:
        """And likewise each one's b and a."""
        return torch.cat(
            [part.flatten(0, 1) for part in rows.unflatten(0, (self.shape.key_heads, -1)).chunk(2, 1)[::-1]]
        )

    def __call__(self, x: Tensor, gain: Tensor | None, context: Context) -> Tensor:
        """Runs on the RMS norm of x."""
        assert gain is not None
        ops = self.ops
        projected = ops.normed_linear(x, gain, self.eps, self.projection)
        if self.gate_projection:
            gates = ops.normed_linear(x, gain, self.eps, self.gate_projection)
            x, z = projected.split(self.widths[:2], 1)
        else:
            x, z, gates = projected.split(self.widths, 1)
        y = context.recurrence(self.index, x, gates, self.weights)
        if self.shape.delta_rule:
            return ops.gate(ops.rms_norm(y, self.gain, self.eps), z, Activation.SILU)
        return ops.rms_norm(ops.gate(y, z, Activation.SILU), self.gain, self.eps)

    def products(self) -> list[Product]:
        normed = [Product(matrix, normed=True) for matrix in (self.projection, self.gate_projection) if matrix]
        return [*normed, Product(self.out, added=True)]
