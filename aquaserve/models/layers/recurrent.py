"""A recurrent layer's projections, convolution and gated norm: Mamba-2, or the gated delta rule."""

from collections.abc import Callable

import torch
from torch import Tensor

from aquaserve.kernels.layout import TAPS, Activation, Matrix, Product, Recurrence, RecurrentWeights
from aquaserve.models.layers.across_workers import whole_rms_norm
from aquaserve.models.layers.context import Context
from aquaserve.models.layers.weights import Outputs, Weights, fused, of_heads
from aquaserve.models.spec import ModelSpec
from aquaserve.parallel.share import Share


def _by_key_head(shape: Recurrence, share: Share) -> tuple[Outputs, Outputs]:
    """The outputs of Qwen3-Next's two projections, which have each key head's q, k, v and z, or b and a, together."""
    repeats, served = share.repeats(shape.key_heads), shape.heads // shape.key_heads
    among_repeats, key = Share(share.rank % repeats, repeats), (shape.key_size, range(shape.key_size))
    value, gate = of_heads(among_repeats, served, shape.value_size), of_heads(among_repeats, served, 1)

    def of_own_heads(count: int, within: Tensor) -> Outputs:
        return count * shape.key_heads, torch.cat([head * count + within for head in share.heads(shape.key_heads)])

    return of_own_heads(*fused(key, key, value, value)), of_own_heads(*fused(gate, gate))


class RecurrentMixer:
    """A recurrent layer, up to its output projection, `out`."""

    def __init__(self, index: int, spec: ModelSpec, whole: Recurrence, weights: Weights) -> None:
        share, shape = weights.share, whole.shared(weights.share)
        self.index, self.shape, self.ops, self.eps = index, shape, weights.backend, spec.eps
        at = f"model.layers.{index}.{'linear_attn' if shape.delta_rule else 'mamba'}"
        # The last two gate the output and the state.
        self.widths = [shape.channels, shape.widths[2], shape.heads * (1 + shape.delta_rule)]
        keys, values = of_heads(share, whole.key_heads, whole.key_size), of_heads(share, whole.heads, whole.value_size)
        heads = of_heads(share, whole.heads, 1)
        channels = fused(keys, keys, values) if shape.delta_rule else fused(values, keys, keys)
        self.gate_projection: Matrix | None = None
        if not shape.delta_rule:
            outputs = fused(values, channels, heads)
            self.projection = weights.matrix({f"{at}.in_proj": outputs}, spec.hidden, arrange=self._from_mamba)
        elif f"{at}.in_proj_qkvz.weight" in weights:
            wide, narrow = _by_key_head(whole, share)
            self._load_delta_projections(at, weights, {"qkvz": wide}, {"ba": narrow})
        else:
            self._load_delta_projections(at, weights, {"qkv": channels, "z": values}, {"a": heads, "b": heads})

        def each(name: str, outputs: Outputs, *more: int) -> Tensor:
            return weights.fp32(f"{at}.{name}", (outputs[0], *more), outputs[1])

        taps = each("conv1d.weight", channels, 1, TAPS)[:, 0]
        rate, step_bias = each("A_log", heads).exp(), each("dt_bias", heads)
        bias = each("conv1d.bias", channels) if f"{at}.conv1d.bias" in weights else taps.new_zeros(len(taps))
        if shape.delta_rule:
            skip = torch.zeros_like(rate)
        else:
            taps, bias, skip = self._from_xbc(taps), self._from_xbc(bias), each("D", heads)
        self.weights = RecurrentWeights(taps.T.contiguous(), bias, rate, step_bias, skip)
        normed = (shape.value_size, None) if shape.delta_rule else values
        self.gain = weights.gain(f"{at}.norm", *normed, offset=False)
        weight, out_bias, self.joins_heads = weights.mixer_output(f"{at}.out_proj", *values)
        self.out = weights.pack(weight, out_bias)

    def _from_xbc(self, rows: Tensor) -> Tensor:
        """Mamba's x, B and C are values, keys and queries."""
        return torch.cat(rows.split(self.shape.widths[::-1])[::-1])

    def _from_mamba(self, rows: Tensor) -> Tensor:
        channels, values, heads = self.widths
        z, xbc, steps = rows.split([values, channels, heads])
        return torch.cat([self._from_xbc(xbc), z, steps])

    def _load_delta_projections(
        self, at: str, weights: Weights, wide: dict[str, Outputs], narrow: dict[str, Outputs]
    ) -> None:
        """The state's gates are a product of their own in a quantized model, where they mostly stay in 16 bits."""
        (channels, values, _), spec, interleaved = self.widths, weights.spec, "qkvz" in wide

        def load(parts: dict[str, Outputs], arrange: Callable[[Tensor], Tensor]) -> Matrix:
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
        return whole_rms_norm(ops, ops.gate(y, z, Activation.SILU), self.gain, self.eps)

    def products(self) -> list[Product]:
        normed = [Product(matrix, normed=True) for matrix in (self.projection, self.gate_projection) if matrix]
        return [*normed, Product(self.out, added=True)]
