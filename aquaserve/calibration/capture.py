"""Runs the model over the calibration text, for its keys and values and for how much an error in each would matter.

That is the Fisher matrix G = E[g gᵀ], where g is the gradient of the loss with respect to a *cached* key or value,
the labels being sampled from the model. An error e in the cache then costs about eᵀ G e / 2 nats of KL divergence.

Only one layer's activations are held at a time: the backward pass computes each layer again from its input, the
gradients go into running sums, and the keys and values go to a temporary file.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from aquaserve.calibration.progress import stage
from aquaserve.calibration.workspace import NO_WORKSPACE, Workspace
from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.choose import best_device, fastest_dtype
from aquaserve.kernels.layout import Heads
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.decoder import Decoder
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError

LOGIT_ROWS = 256


class Capture:
    """Keys (before RoPE) and values at every position but the sinks, their Fisher matrices, and each one's ‖g‖²."""

    def __init__(self, file: IO[bytes], heads: Heads, layers: int, rows: Tensor, device: torch.device) -> None:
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

    taps: tuple[Tensor, Tensor]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.taps = torch.zeros_like(k, requires_grad=True), torch.zeros_like(v, requires_grad=True)
        queries, *exact = (x.split(PAGE, 2) for x in self.split_heads(layer, q, k, v))
        _, *cached = (x.split(PAGE, 2) for x in self.split_heads(layer, q, k + self.taps[0], v + self.taps[1]))
        out = []
        for i, page in enumerate(queries):
            keys, values = (torch.cat([*old[:i], new[i]], 2) for old, new in zip(cached, exact, strict=True))
            mask = self.positions[: keys.shape[2]] <= self.positions[i * PAGE : (i + 1) * PAGE, None]
            out.append(self.attend(layer, page, keys, values, mask))
        return torch.cat(out)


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


def _forward(found: Capture, decoder: Decoder, row: int, ids: Tensor) -> list[Tensor]:
    """Stores one row's keys and values. Returns each layer's input, and the last one's output."""
    attention = CachelessAttention(decoder.spec, torch.arange(len(ids), device=found.device))

    def keep(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        found.write(layer, row, k, v)
        return attention(layer, q, k, v)

    inputs = [decoder.embed(ids)]
    for layer in decoder.layers:
        inputs.append(layer(inputs[-1], keep))
    return inputs


@torch.enable_grad()
def _measure(found: Capture, decoder: Decoder, rows: Tensor) -> None:
    """Runs each row forward and backward."""
    tapped = _TappedAttention(decoder.spec, torch.arange(rows.shape[1], device=found.device))
    rng = torch.Generator().manual_seed(0)
    with stage("sensitivity", len(rows) * found.layers) as advance:
        for row, ids in enumerate(rows):
            inputs = _forward(found, decoder, row, ids)
            gradient = _loss_gradient(decoder, inputs.pop(), rng)
            for layer in reversed(decoder.layers):
                x = inputs.pop().requires_grad_()
                y = layer(x, tapped)
                gradient, *taps = torch.autograd.grad(y, (x, *tapped.taps), gradient, materialize_grads=True)
                for half, tap in enumerate(taps):
                    g = tap[SINKS:].float()
                    found.fisher[layer.index, half].addmm_(g.T, g, alpha=1 / found.tokens)
                    found.importance[layer.index, half, row] = g.square().sum(1)
                advance()
    if not found.fisher.isfinite().all():
        raise UserError("The model's activations are not finite on the calibration text. Its weights may be damaged.")


def _fill(found: Capture, decoder: Decoder, rows: Tensor, workspace: Workspace) -> None:
    if saved := workspace.load_tensors("sensitivity"):
        found.fisher.copy_(saved["fisher"])
        found.importance.copy_(saved["importance"])
        for row, ids in enumerate(rows):  # the keys and values are gigabytes, and cheap beside the backward pass
            _forward(found, decoder, row, ids)
    else:
        _measure(found, decoder, rows)
        workspace.save_tensors("sensitivity", fisher=found.fisher, importance=found.importance)


def check_room(spec: ModelSpec, tokens: int) -> None:
    """Raises UserError unless the temporary folder has room for the keys and values of so many tokens."""
    size = tokens * len(spec.layers) * 2 * spec.heads.width * fastest_dtype(best_device()).itemsize
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(f"Calibration needs {size >> 20} MiB in {folder}, which has {free >> 20}. TMPDIR can move it.")


@contextmanager
def capture(folder: Path, rows: Tensor, workspace: Workspace = NO_WORKSPACE) -> Iterator[Capture]:
    """Captures rows of token ids. The model is loaded for this, and is gone again by the time of the `yield`."""
    device = best_device()
    dtype = fastest_dtype(device)
    spec = read_spec(folder, "bfloat16" if dtype == torch.bfloat16 else "auto")
    with tempfile.TemporaryFile() as file:
        found = Capture(file, spec.heads, len(spec.layers), rows, device)
        _fill(found, Decoder(spec, Checkpoint(folder), ReferenceBackend(device, dtype)), rows.to(device), workspace)
        yield found
