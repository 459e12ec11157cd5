"""Runs the model over the calibration text, for its keys and values and for how much an error in each would matter.

That is the Fisher matrix G = E[g gᵀ], where g is the gradient of the loss with respect to a *cached* key or value,
the labels being sampled from the model. An error e in the cache then costs about eᵀ G e / 2 nats of KL divergence.

Only one layer's weights and activations are on the device at a time. The backward pass computes each layer again from
its input, the gradients go into running sums, and the keys and values go to a temporary file.
"""

import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from aquaserve.calibration.progress import stage
from aquaserve.calibration.sizes import slices_for
from aquaserve.calibration.workspace import NO_WORKSPACE, Workspace
from aquaserve.config.paging import HALF_PAGE, PAGE, SINKS
from aquaserve.kernels.choose import best_device, fastest_dtype
from aquaserve.kernels.layout import Heads
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.kernels.reference.dense import rotate
from aquaserve.models.decoder import Decoder, Layer
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.spec import ModelSpec
from aquaserve.models.streamed import StreamedDecoder
from aquaserve.system.errors import UserError

LOGIT_ROWS = 256
INPUTS_SHARE = 1 / 8  # of the weights' size, that the layers' inputs may take. Weights are read twice a batch.


class Capture:
    """Keys (before RoPE) and values at every position but the sinks, their Fisher matrices, and each one's ‖g‖².

    Its layers are those that attend, group after group. If they are sliced, its layers and heads are the slices'.
    """

    def __init__(
        self, file: IO[bytes], heads: Heads, chains: Sequence[int], rows: Tensor, device: torch.device
    ) -> None:
        """`chains` are the numbers of layers in the groups."""
        self.depths, layers = [depth for count in chains for depth in range(count)], sum(chains)
        self.heads, self.layers, self.device = heads, layers, device
        self.dtype = fastest_dtype(device)
        self.fisher = torch.zeros(layers, 2, heads.width, heads.width, device=device)
        self._file, self._rows, self._length = file, len(rows), rows.shape[1] - SINKS
        self._row_bytes = self._length * 2 * heads.width * self.dtype.itemsize
        self.importance = torch.zeros(layers, 2, self._rows, self._length, device=device)

    @property
    def tokens(self) -> int:
        return self._rows * self._length

    def write(self, layer: int, row: int, k: Tensor, v: Tensor) -> None:
        data = torch.stack([k, v], 1)[SINKS:].cpu()
        try:
            self._file.seek((layer * self._rows + row) * self._row_bytes)
            self._file.write(data.view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            size = self.layers * self._rows * self._row_bytes >> 20
            raise UserError(
                f"Calibration needs {size} MiB in {tempfile.gettempdir()}: {error.strerror}. TMPDIR can move it."
            ) from None

    def read(self, layer: int) -> tuple[Tensor, ...]:
        """Keys and values, both fp32 [tokens, C]."""
        data = torch.empty(self._rows * self._row_bytes, dtype=torch.uint8)
        self._file.seek(layer * len(data))
        self._file.readinto(data.numpy().data)  # type: ignore[attr-defined]
        both = data.to(self.device).view(self.dtype).view(self.tokens, 2, -1)
        return tuple(x.to(torch.float32, memory_format=torch.contiguous_format) for x in both.unbind(1))


class _TappedAttention(CachelessAttention):
    """Attention in which earlier pages are read through `taps`, whose gradients are then those of the cache."""

    taps: tuple[Tensor, ...] = ()

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sink_bias: Tensor | None = None) -> Tensor:
        heads = self.spec.attention_of(layer).heads
        self.taps = torch.zeros_like(k, requires_grad=True), torch.zeros_like(v, requires_grad=True)
        queries, *exact = self.split_heads(layer, q, k, v)
        _, *cached = self.split_heads(layer, q, k + self.taps[0], v + self.taps[1])
        pieces = [(old.split(HALF_PAGE, 2), new.split(HALF_PAGE, 2)) for old, new in zip(cached, exact, strict=True)]
        out = []
        for i, page in enumerate(queries.split(PAGE, 2)):
            # The half page before this page comes in both forms, and each query sees one of them.
            recent, start = max(2 * i - 1, 0), i * PAGE
            oldest = heads.first_seen(start) // HALF_PAGE
            keys, values = (torch.cat([*old[oldest : 2 * i], *new[recent : 2 * i + 2]], 2) for old, new in pieces)
            at = self.positions[start : start + PAGE, None]
            first, later = (at // HALF_PAGE - 1) * HALF_PAGE, self.positions[recent * HALF_PAGE : start + PAGE]
            earlier = self.positions[oldest * HALF_PAGE : start]
            sealed = (earlier < first) & (at - earlier < heads.window) if heads.window else earlier < first
            mask = torch.cat([sealed, (first <= later) & (later <= at)], 1)
            out.append(self.attend(layer, page, keys, values, mask, sink_bias))
        return torch.cat(out)


class _RecordedAttention(CachelessAttention):
    """Attention that first writes its keys and values to one row of a Capture."""

    found: Capture
    row: int

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sink_bias: Tensor | None = None) -> Tensor:
        # The encoder reads keys that were rounded after RoPE, so a channel of next to nothing has its partner's
        # rounding in it. OLMo 2 has many. A fit that never saw that noise would magnify it.
        rope, at = self.ropes[layer], self.positions
        stored = rotate(rotate(k.float(), at, rope).to(self.spec.dtype).float(), at, rope, inverse=True).to(k.dtype)
        slices = list(zip(*(x.split(self.found.heads.width, 1) for x in (stored, v)), strict=True))
        for index, both in enumerate(slices, self.spec.cached_layers.index(layer) * len(slices)):
            self.found.write(index, self.row, *both)
        return super().attention(layer, q, k, v, sink_bias)


def _loss_gradient(decoder: Decoder, x: Tensor, rng: torch.Generator) -> Tensor:
    parts = []
    for part in x.split(LOGIT_ROWS):
        part = part.detach().requires_grad_()
        logits = decoder.logits(part)
        error = logits.detach().float().softmax(1)  # the gradient of cross-entropy is this, less 1 at the label
        at = torch.rand(len(part), 1, generator=rng).to(x.device)
        labels = torch.searchsorted(error.cumsum(1), at).clamp(max=error.shape[1] - 1)
        error.scatter_add_(1, labels, -torch.ones_like(at))
        parts.append(torch.autograd.grad(logits, part, error.to(logits.dtype))[0])
    return torch.cat(parts)


def _forward(found: Capture, model: StreamedDecoder, first_row: int, streams: list[Tensor]) -> Iterator[list[Tensor]]:
    """Stores the keys and values of some embedded rows. Yields each layer's inputs, and the last one's outputs."""
    context = _RecordedAttention(model.spec, torch.arange(len(streams[0]), device=found.device))
    context.found = found
    for layer in map(model.layer, range(len(model.spec.layers))):
        yield streams
        inputs, streams = streams, []
        for context.row, x in enumerate(inputs, first_row):
            streams.append(layer(x, context))
    yield streams


def _batches(model: StreamedDecoder, ends: Decoder, rows: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    """Yields the first row and the embeddings of as many rows at a time as `INPUTS_SHARE` allows."""
    weights = sum(tensor.numel() for tensor in model.tensors.values())
    size = max(1, int(INPUTS_SHARE * weights) // (len(model.spec.layers) * rows.shape[1] * model.spec.hidden))
    for first in range(0, len(rows), size):
        yield first, list(map(ends.embed, rows[first : first + size]))


def _backward(
    found: Capture, layer: Layer, first_row: int, inputs: list[Tensor], gradients: list[Tensor]
) -> Iterator[Tensor]:
    """Adds one layer's gradients for some rows to the sums. Yields that of each row's input."""
    tapped = _TappedAttention(layer.spec, torch.arange(len(inputs[0]), device=found.device))
    for row, (x, gradient) in enumerate(zip(inputs, gradients, strict=True), first_row):
        y = layer(x := x.to(found.device).requires_grad_(), tapped)
        gradient, *taps = torch.autograd.grad(y, (x, *tapped.taps), gradient, materialize_grads=True)
        for half, tap in enumerate(taps):
            slices = tap[SINKS:].float().split(found.heads.width, 1)
            for index, g in enumerate(slices, layer.spec.cached_layers.index(layer.index) * len(slices)):
                found.fisher[index, half].addmm_(g.T, g, alpha=1 / found.tokens)
                found.importance[index, half, row] = g.square().sum(1)
        yield gradient


@torch.enable_grad()
def _measure(found: Capture, model: StreamedDecoder, rows: Tensor) -> None:
    """Runs each row forward and backward."""
    rng, ends, layers = torch.Generator().manual_seed(0), model.embedding_and_head(), len(model.spec.layers)
    with stage("sensitivity", len(rows) * layers) as advance:
        for first, embedded in _batches(model, ends, rows):
            inputs = [[x.cpu() for x in streams] for streams in _forward(found, model, first, embedded)]
            gradients = [_loss_gradient(ends, x.to(found.device), rng) for x in inputs.pop()]
            for index in reversed(range(layers)):
                later, gradients = gradients, []
                for gradient in _backward(found, model.layer(index), first, inputs.pop(), later):
                    gradients.append(gradient)
                    advance()
    if not found.fisher.isfinite().all():
        raise UserError("The model's activations are not finite on the calibration text. Its weights may be damaged.")


def _fill(found: Capture, model: StreamedDecoder, rows: Tensor, workspace: Workspace) -> None:
    if saved := workspace.load_tensors("sensitivity"):
        found.fisher.copy_(saved["fisher"])
        found.importance.copy_(saved["importance"])
        # The keys and values are gigabytes, and cheap beside the backward pass.
        for batch in _batches(model, model.embedding_and_head(), rows):
            deque(_forward(found, model, *batch), maxlen=0)
    else:
        _measure(found, model, rows)
        workspace.save_tensors("sensitivity", fisher=found.fisher, importance=found.importance)


def check_room(spec: ModelSpec, tokens: int) -> None:
    """Raises UserError unless the temporary folder has room for the keys and values of so many tokens."""
    size = tokens * len(spec.cached_layers) * 2 * spec.heads.width * fastest_dtype(best_device()).itemsize
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(f"Calibration needs {size >> 20} MiB in {folder}, which has {free >> 20}. TMPDIR can move it.")


@contextmanager
def capture(folder: Path, rows: Tensor, workspace: Workspace = NO_WORKSPACE) -> Iterator[Capture]:
    """Captures rows of token ids. None of the model is in memory by the time of the `yield`."""
    device = best_device()
    dtype = fastest_dtype(device)
    spec = read_spec(folder, "bfloat16" if dtype == torch.bfloat16 else "auto")
    with tempfile.TemporaryFile() as file:
        slices = slices_for(spec.heads.kv, spec.heads.size)
        chains = [len(group.layers) * slices for group in spec.cache_groups]
        found = Capture(file, spec.heads.sliced(slices), chains, rows, device)
        ops = ReferenceBackend(device, dtype)
        _fill(found, StreamedDecoder(spec, Checkpoint(folder), ops), rows.to(device), workspace)
        yield found
