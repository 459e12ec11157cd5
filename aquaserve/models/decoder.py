"""The one decoder. It is handed its operations and its attention, so it serves, calibrates and trains."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Product
from aquaserve.models.layers.feed_forward import DenseMLP, MoELayer, load_feed_forward
from aquaserve.models.layers.weights import Weights
from aquaserve.models.spec import ModelSpec

# (layer, queries [T, H·D], keys [T, C], values [T, C]) → [T, H·D]. Queries and keys come before RoPE.
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Layer:
    """One decoder layer, bound to its weights."""

    def __init__(self, index: int, spec: ModelSpec, weights: Weights) -> None:
        self.index, self.spec, self.ops = index, spec, weights.backend
        name, layer = f"model.layers.{index}", spec.layers[index]
        heads, self.qk_norm = layer.attention.heads, layer.qk_norm
        at, queries = f"{name}.self_attn", heads.queries * heads.size
        self.widths = [queries, heads.width, heads.width]
        self.norms_outputs = layer.norms_outputs
        norms = ("post_attention", "post_feedforward") if layer.norms_outputs else ("input", "post_attention")
        self.attention_gain, self.feed_forward_gain = (
            weights.gain(f"{name}.{n}_layernorm", spec.hidden) for n in norms
        )
        apart = {f"{at}.{p}_proj": n for p, n in zip("qkv", self.widths, strict=True)}
        fused = f"{at}.qkv_proj.weight" in weights
        self.qkv = weights.matrix({f"{at}.qkv_proj": sum(self.widths)} if fused else apart, spec.hidden)
        if self.qk_norm:
            self.q_gain = weights.gain(f"{at}.q_norm", heads.size if self.qk_norm == "head" else queries)
            self.k_gain = weights.gain(f"{at}.k_norm", heads.size if self.qk_norm == "head" else heads.width)
        self.out = weights.matrix({f"{at}.o_proj": spec.hidden}, queries)
        self.feed_forward = load_feed_forward(weights, name, spec.hidden, layer.selector)

    def attend(self, x: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
        """Runs the layer's first half, and returns the feed-forward's input, and the residual stream."""
        x = self._attend(x, attention)
        return self.ops.rms_norm(x, self.feed_forward_gain, self.spec.eps), x

    def _attend(self, x: Tensor, attention: Attention) -> Tensor:
        ops, eps, gain = self.ops, self.spec.eps, self.attention_gain
        qkv = ops.linear(x, self.qkv) if self.norms_outputs else ops.normed_linear(x, gain, eps, self.qkv)
        q, k, v = qkv.split(self.widths, 1)
        if self.qk_norm:
            q, k = ops.rms_norm(q, self.q_gain, eps), ops.rms_norm(k, self.k_gain, eps)
        if self.norms_outputs:
            return ops.rms_norm(ops.linear(attention(self.index, q, k, v), self.out), gain, eps, x)
        return ops.linear(attention(self.index, q, k, v), self.out, x, self.spec.residual_scale)

    def __call__(self, x: Tensor, attention: Attention) -> Tensor:
        block, spec = self.feed_forward, self.spec
        if not isinstance(block, DenseMLP):
            return block(*self.attend(x, attention), spec.residual_scale)
        x = self._attend(x, attention)
        if self.norms_outputs:
            return self.ops.rms_norm(block(x, None, 1.0), self.feed_forward_gain, spec.eps, x)
        return block.normed(x, self.feed_forward_gain, spec.eps, spec.residual_scale)

    def products(self) -> list[Product]:
        found = [Product(self.qkv, normed=True), Product(self.out, added=True), *self.feed_forward.products()]
        return [Product(product.matrix) for product in found] if self.norms_outputs else found


def head_is_tied(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the head is the embedding. As in transformers, one that differs is not, whatever the config says."""
    head, embedding = (tensors.get(f"{name}.weight") for name in ("lm_head", "model.embed_tokens"))
    return spec.tied and (head is None or embedding is None or head.equal(embedding))


class Decoder:
    """A whole model, from tensors that are named as transformers saves them."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Tensor], ops: Backend) -> None:
        self.spec, self.ops = spec, ops
        weights = Weights(tensors, ops, spec.dtype)
        self.embedding = self.head = weights.matrix({"model.embed_tokens": spec.vocab}, spec.hidden)
        self.layers = [Layer(i, spec, weights) for i in range(len(spec.layers))]
        self.final_gain = weights.gain("model.norm", spec.hidden)
        if head_is_tied(spec, tensors):
            weights.unused.discard("lm_head.weight")
        else:
            self.head = weights.matrix({"lm_head": spec.vocab}, spec.hidden)
        weights.refuse_unused()

    def embed(self, ids: Tensor) -> Tensor:
        return self.ops.embed(ids, self.embedding, self.spec.embedding_scale)

    def forward(self, ids: Tensor, attention: Attention) -> Tensor:
        """Runs all layers, and returns the residual stream after the last, [T, hidden]."""
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, attention)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.normed_linear(x, self.final_gain, self.spec.eps, self.head, self.spec.logit_scale)

    def products(self) -> Iterator[Product]:
        """Each linear layer of a step."""
        for layer in self.layers:
            yield from layer.products()
        yield Product(self.head, normed=True)

    def expert_layers(self) -> list[MoELayer]:
        return [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoELayer)]

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Leaves the tokens of the steps that run inside it out of the experts' loads."""
        loads = [(layer.load, layer.load.clone()) for layer in self.expert_layers()]
        yield
        for load, before in loads:
            load.copy_(before)
