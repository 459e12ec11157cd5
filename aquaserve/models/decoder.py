"""The one decoder. It is handed its operations and its context, so it serves, calibrates and trains."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Matrix, Product, Recurrence
from aquaserve.models.layers.across_workers import once, side_by_side, summed
from aquaserve.models.layers.context import Context
from aquaserve.models.layers.feed_forward import DenseMLP, MoELayer
from aquaserve.models.layers.feed_forward_weights import load_feed_forward
from aquaserve.models.layers.recurrent import RecurrentMixer
from aquaserve.models.layers.self_attention import SelfAttention
from aquaserve.models.layers.weights import Weights
from aquaserve.models.spec import ModelSpec

# The names of the norms before and after the mixer, and before and after the feed-forward.
_NORMS = {
    "inputs": ("input", None, "post_attention", None),
    "outputs": (None, "post_attention", None, "post_feedforward"),
    "both": ("input", "post_attention", "pre_feedforward", "post_feedforward"),
}


class Layer:
    """One decoder layer, bound to its weights."""

    def __init__(self, index: int, spec: ModelSpec, weights: Weights) -> None:
        self.index, self.spec, self.ops = index, spec, weights.backend
        name, layer = f"model.layers.{index}", spec.layers[index]
        self.before_mixer, self.after_mixer, self.before_feed_forward, self.after_feed_forward = (
            None if norm is None else weights.gain(f"{name}.{norm}_layernorm", spec.hidden)
            for norm in _NORMS[layer.norms]
        )
        self.mixer: SelfAttention | RecurrentMixer = (
            RecurrentMixer(index, spec, layer.mixer, weights)
            if isinstance(layer.mixer, Recurrence)
            else SelfAttention(index, spec, weights)
        )
        self.feed_forward = load_feed_forward(weights, name, spec.hidden, layer.selector)

    def attend(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Runs the layer's first half, and returns the feed-forward's input, and the residual stream."""
        x, gain = self._mix(x, context), self.before_feed_forward
        return x if gain is None else self.ops.rms_norm(x, gain, self.spec.eps), x

    def _project(self, y: Tensor, matrix: Matrix, norm: Tensor | None, residual: Tensor) -> Tensor:
        """Ends one half of the layer: adds the sum of the workers' products to the residual, after a `norm` or not."""
        ops = self.ops
        if norm is None:
            return summed(ops, ops.linear(y, matrix, once(ops, residual), self.spec.residual_scale))
        return ops.rms_norm(summed(ops, ops.linear(y, matrix)), norm, self.spec.eps, residual)

    def _mix(self, x: Tensor, context: Context) -> Tensor:
        mixer, y = self.mixer, self.mixer(x, self.before_mixer, context)
        return self._project(side_by_side(self.ops, y) if mixer.joins_heads else y, mixer.out, self.after_mixer, x)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        block, spec, ops, gain = self.feed_forward, self.spec, self.ops, self.before_feed_forward
        if not isinstance(block, DenseMLP):
            normed, x = self.attend(x, context)
            return summed(ops, block(normed, once(ops, x), spec.residual_scale))
        x = self._mix(x, context)
        wide = ops.linear(x, block.gate_up) if gain is None else ops.normed_linear(x, gain, spec.eps, block.gate_up)
        return self._project(wide, block.down, self.after_feed_forward, x)

    def products(self) -> list[Product]:
        normed, added = self.before_mixer is not None, self.after_mixer is None and not self.ops.peers.rank
        found = [*self.mixer.products(), *self.feed_forward.products()]
        return [one._replace(normed=one.normed and normed, added=one.added and added) for one in found]


def head_is_tied(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the head is the embedding. As in transformers, one that differs is not, whatever the config says."""
    if not spec.tied or any(f"lm_head.{part}" in tensors for part in ("weight_scale", "weight_scale_inv", "qweight")):
        return False
    head, embedding = (tensors.get(f"{name}.weight") for name in ("lm_head", "model.embed_tokens"))
    return head is None or embedding is None or head.equal(embedding)


class Decoder:
    """A whole model, or one worker's share of it, from tensors that are named as transformers saves them.

    Workers split the vocabulary, the heads, and the feed-forward layers' width or their experts. Each has the whole of
    the residual stream.
    """

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Tensor], ops: Backend) -> None:
        self.spec, self.ops = spec, ops
        weights = Weights(tensors, ops, spec)
        self._vocabularies = [share.run(spec.vocab) for share in ops.peers.share.everyones()]
        tokens = spec.vocab, self._vocabularies[ops.peers.rank]
        self.embedding = self.head = weights.table("model.embed_tokens", tokens, spec.hidden)
        self.layers = [Layer(i, spec, weights) for i in range(len(spec.layers))]
        self.final_gain = weights.gain("model.norm", spec.hidden)
        if head_is_tied(spec, tensors):
            weights.unused.discard("lm_head.weight")
        else:
            self.head = weights.matrix({"lm_head": tokens}, spec.hidden)
        weights.refuse_unused()

    def embed(self, ids: Tensor) -> Tensor:
        ops, own = self.ops, self._vocabularies[self.ops.peers.rank]
        if ops.peers.workers == 1:
            return ops.embed(ids, self.embedding, self.spec.embedding_scale)
        rows = ops.empty(len(ids), dtype=ids.dtype)
        ops.call(lambda ids, rows: torch.clamp(ids - own.start, 0, len(own) - 1, out=rows), ids, rows)
        x = ops.embed(rows, self.embedding, self.spec.embedding_scale)
        ops.call(lambda ids, rows, x: x.masked_fill_((ids != rows + own.start)[:, None], 0), ids, rows, x)
        return summed(ops, x)

    def forward(self, ids: Tensor, context: Context) -> Tensor:
        """Runs all layers, and returns the residual stream after the last, [T, hidden]."""
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, context)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """[T, vocabulary]. Only the leader asks for them, and it has the other workers compute their parts."""
        peers = self.ops.peers
        if peers.workers == 1:
            return self._own_logits(x)
        with peers.together(self._help_with_logits, len(x)):
            parts = self._gathered_logits(x.contiguous()).split([len(x) * len(own) for own in self._vocabularies])
        return torch.cat([part.view(len(x), -1) for part in parts], 1)

    def _help_with_logits(self, rows: int) -> None:
        self._gathered_logits(self.final_gain.new_empty(rows, self.spec.hidden))

    def _gathered_logits(self, x: Tensor) -> Tensor:
        self.ops.peers.broadcast(x)
        return self.ops.peers.gather(self._own_logits(x).flatten(), [len(x) * len(own) for own in self._vocabularies])

    def _own_logits(self, x: Tensor) -> Tensor:
        spec, cap = self.spec, self.spec.logit_cap
        logits = self.ops.normed_linear(x, self.final_gain, spec.eps, self.head, spec.logit_scale / (cap or 1))
        return logits.tanh() * cap if cap else logits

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
