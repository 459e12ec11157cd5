"""An attention layer's projections and norms.

Kernels take heads of a few sizes, and rotate component i with i + D/2. So a head of another size, or with RoPE on only
a part of it, is rearranged as it is loaded: zeros fill it out, and what isn't rotated lies in pairs of frequency 0.
"""

from functools import partial

import torch
from torch import Tensor

from aquaserve.kernels.layout import Activation, Product
from aquaserve.kernels.quantized import QuantizedWeight
from aquaserve.kv_cache.spec import AttentionSpec
from aquaserve.models.layers.across_workers import whole_rms_norm
from aquaserve.models.layers.context import Context
from aquaserve.models.layers.weights import Outputs, Weights, fused, of_heads
from aquaserve.models.spec import ModelSpec


class _HeadLayout:
    """Where the components of a checkpoint's head lie in the kernels'."""

    def __init__(self, attention: AttentionSpec) -> None:
        self.padded, self.size = attention.heads.size, attention.heads.size - attention.padding
        pairs, half = sum(map(bool, attention.frequencies)), self.padded // 2
        turned, still = torch.arange(pairs), torch.arange(pairs, self.size // 2)
        self.places, self.rotary = torch.cat([turned, half + turned, still, half + still]), 2 * pairs

    def arrange(self, x: Tensor, factors: Tensor | None = None) -> Tensor:
        """Rearranges heads along the first dimension, after multiplying each one's components by `factors`."""
        if factors is None and self.places.equal(torch.arange(self.padded)):
            return x
        heads = x.unflatten(0, (-1, self.size)).movedim(1, -1)
        heads = heads if factors is None else (heads * factors.to(x.device)).to(x.dtype)
        wide = heads.new_zeros(*heads.shape[:-1], self.padded).index_copy(-1, self.places.to(x.device), heads)
        return wide.movedim(-1, 1).flatten(0, 1)


class SelfAttention:
    """An attention layer, up to its output projection, `out`, whose stored inputs lie at `out_places`."""

    def __init__(self, index: int, spec: ModelSpec, weights: Weights) -> None:
        self.index, self.ops, self.eps = index, weights.backend, spec.eps
        at, layer, attention = f"model.layers.{index}.self_attn", spec.layers[index], spec.attention_of(index)
        share, whole, layout = weights.share, attention.heads, _HeadLayout(attention)
        heads = whole.shared(share)
        queries, keys = (of_heads(share, count, layout.size) for count in (whole.queries, whole.kv))
        # The heads' scale has RoPE's gain, so the queries give it back wherever nothing is rotated.
        factors, rotary = None, layout.rotary if layer.rotates else 0
        if layer.rope_gain != 1 and rotary < layout.size:
            factors = torch.where(torch.arange(layout.size) < rotary, 1.0, layer.rope_gain**-2)

        parts = [of_heads(share, whole.queries, layout.size * (1 + layer.gates_output)), keys, keys]
        sizes = [len(own) for _, own in parts]
        names: dict[str, Outputs] = {f"{at}.{p}_proj": part for p, part in zip("qkv", parts, strict=True)}
        if f"{at}.qkv_proj.weight" in weights:
            names = {f"{at}.qkv_proj": fused(*parts)}

        def arrange(rows: Tensor) -> Tensor:
            q, k, v = rows.split(sizes)
            q, *gates = (part.flatten(0, 1) for part in q.unflatten(0, (heads.queries, -1, layout.size)).unbind(1))
            return torch.cat(
                [layout.arrange(q, None if layer.qk_norm else factors), *map(layout.arrange, (k, v, *gates))]
            )

        self.qkv = weights.matrix(names, spec.hidden, arrange=arrange)
        self.widths = [heads.queries * heads.size, heads.width, heads.width]
        self.widths += self.widths[:1] if layer.gates_output else []
        weight, bias, self.joins_heads = weights.mixer_output(f"{at}.o_proj", *queries)
        taken = whole.queries if self.joins_heads else heads.queries
        self.out_places = (torch.arange(taken)[:, None] * layout.padded + layout.places).flatten()
        if isinstance(weight, QuantizedWeight):
            weight = weight.with_inputs_at(self.out_places, taken * layout.padded)
        else:
            weight = layout.arrange(weight.T).T
        self.out = weights.pack(weight, bias)

        self.qk_gains: list[Tensor] = []
        real = layout.size / layout.padded  # of a mean over a padded head
        for name, part, own in (("q", queries, factors), ("k", keys, None)) if layer.qk_norm else ():
            gain = weights.gain(f"{at}.{name}_norm", *((layout.size, None) if layer.qk_norm == "head" else part))
            self.qk_gains.append(layout.arrange(gain if real == 1 else gain * real**0.5, own).contiguous())
        self.qk_eps, self.norms_whole_layer = spec.eps * real, layer.qk_norm == "layer"
        self.sink_bias: Tensor | None = None
        if layer.learned_sinks:
            self.sink_bias = -weights.fp32(f"{at}.sinks", (whole.queries,), share.heads(whole.queries))

    def __call__(self, x: Tensor, gain: Tensor | None, context: Context) -> Tensor:
        """Runs on x, or if there is a `gain` on its RMS norm."""
        ops = self.ops
        projected = ops.linear(x, self.qkv) if gain is None else ops.normed_linear(x, gain, self.eps, self.qkv)
        q, k, v, *gates = projected.split(self.widths, 1)
        if self.qk_gains:
            norm = partial(whole_rms_norm, ops) if self.norms_whole_layer else ops.rms_norm
            q, k = (norm(one, own, self.qk_eps) for one, own in zip((q, k), self.qk_gains, strict=True))
        y = context.attention(self.index, q, k, v, self.sink_bias)
        return ops.gate(y, gates[0], Activation.SIGMOID) if gates else y

    def products(self) -> list[Product]:
        return [Product(self.qkv, normed=True), Product(self.out, added=True)]
