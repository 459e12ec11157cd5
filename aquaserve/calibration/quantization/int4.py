"""Runs a text through the 16-bit model a layer at a time, and writes each layer's weights in int4.

Tensors are named and packed as compressed-tensors has them.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from aquaserve.calibration.quantization.gptq import InputStatistics, gptq
from aquaserve.kernels.choose import best_device, fastest_dtype
from aquaserve.kernels.layout import Dispatch, ExpertInput, Matrix
from aquaserve.kernels.quantized import QuantizedWeight, join, join_nibbles, nearest
from aquaserve.kernels.reference import dense, experts
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.decoder import Layer, head_is_tied
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.layers.feed_forward import AutonomousMoE, MoELayer
from aquaserve.models.layers.self_attention import SelfAttention
from aquaserve.models.loading.checkpoint import INDEX, Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.quantization.roles import Role, role_of
from aquaserve.models.quantization.scheme import AT_LOAD
from aquaserve.models.streamed import LAYERS, StreamedDecoder
from aquaserve.system.errors import UserError

GROUP = AT_LOAD["int4"][1]
AT_ONCE = 1 << 26  # weights that are rounded together


class _Moments:
    """The second moment of a matrix's inputs. Experts that all read the layer's input share one."""

    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}
        self.tokens: dict[int, int] = {}
        self.places: Tensor | slice = slice(None)  # of the stored weight's inputs, among the matrix's

    def add(self, x: Tensor, expert: int = 0) -> None:
        x = x[:, self.places].float()
        self.sums[expert] = self.sums[expert].addmm_(x.T, x) if expert in self.sums else x.T @ x
        self.tokens[expert] = self.tokens.get(expert, 0) + len(x)

    def statistics(self, which: range) -> InputStatistics:
        moment = torch.stack([self.sums.pop(expert) for expert in which])
        if not moment.isfinite().all():
            raise UserError("The model's activations are not finite. Its weights may be damaged.")
        return InputStatistics(moment, torch.tensor([self.tokens[expert] for expert in which]))


class _Watcher(ReferenceBackend):
    """A back end that sums the moments of the inputs of the matrices in `watched`, by their ids."""

    watched: dict[int, _Moments]

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        if moments := self.watched.get(id(matrix)):
            moments.add(x)
        return dense.linear(x, matrix, residual, scale)

    def grouped_linear(
        self, x: Tensor, matrix: Matrix, dispatch: Dispatch, source: ExpertInput, gate: Tensor | None = None
    ) -> Tensor:
        moments = self.watched.get(id(matrix))
        if moments and source == ExpertInput.TOKEN:
            moments.add(x)
        elif moments:
            pairs = x.reshape(-1, matrix.inputs)[dispatch.pairs.flatten()]
            for expert, own in enumerate(pairs.split(dispatch.starts.diff().tolist())):
                moments.add(own, expert)
        return experts.grouped_linear(x, matrix, dispatch, source, gate)


def _matrices(layer: Layer) -> dict[Role, Matrix]:
    block = layer.feed_forward
    up, down = (block.w_p, block.w_o) if isinstance(block, AutonomousMoE) else (block.gate_up, block.down)
    found: dict[Role, Matrix] = {"mixer input": layer.mixer.products()[0].matrix, "mixer output": layer.mixer.out}
    if isinstance(block, MoELayer) and block.shared:
        found |= {"shared gate and up": block.shared.mlp.gate_up, "shared down": block.shared.mlp.down}
    return found | {"gate and up": up, "down": down}


def _quantize_together(weights: Mapping[str, Tensor], moments: _Moments) -> Iterator[tuple[str, QuantizedWeight]]:
    """Quantizes the tensors of one role, which are in their experts' order."""
    rows, count = torch.cat([weight.flatten(0, -2) for weight in weights.values()]), len(moments.sums)
    if count == 1:
        shared = moments.statistics(range(1))
        parts = [gptq(part[None], shared, GROUP) for part in rows.split(max(1, AT_ONCE // rows.shape[1]))]
    else:
        stacked = rows.unflatten(0, (count, -1))
        each = max(1, AT_ONCE // max(stacked[0].numel(), rows.shape[1] ** 2))
        batches = (range(first, min(first + each, count)) for first in range(0, count, each))
        parts = [gptq(stacked[batch.start : batch.stop], moments.statistics(batch), GROUP) for batch in batches]
    whole, first = join([part.map_rows(lambda x: x.flatten(0, 1)) for part in parts]), 0
    for name, weight in weights.items():
        own, shape = slice(first, first := first + weight[..., 0].numel()), weight.shape[:-1]
        yield name, whole.map_rows(lambda x: x[own].unflatten(0, shape).clone())  # noqa: B023 (it is called at once)


def _layer_tensors(tensors: Checkpoint, index: int, moments: Mapping[Role, _Moments]) -> dict[str, Tensor]:
    names = [name for name in tensors if name.startswith(f"{LAYERS}{index}.")]
    names.sort(key=lambda name: list(map(int, re.findall(r"\.(\d+)\.", name))))
    found = {name: tensors[name].clone() for name in names if not role_of(name)}
    for role, own in moments.items():
        # gpt-oss's experts, the only ones with a bias of this name, are stored transposed.
        weights = {n: tensors[n].mT if f"{n}_bias" in tensors else tensors[n] for n in names if role_of(n) == role}
        for name, weight in _quantize_together(weights, own):
            words = join_nibbles(F.pad(weight.codes, (0, -weight.shape[-1] % 8))).view(torch.int32)
            found |= {
                f"{name}_packed": words,
                f"{name}_scale": weight.scales,
                f"{name}_shape": torch.tensor(weight.shape),
            }
    return found


def _other_tensors(model: StreamedDecoder) -> dict[str, Tensor]:
    tensors, found = model.tensors, dict[str, Tensor]()
    left_out = (LAYERS, *model.spec.unread, *["lm_head."] * head_is_tied(model.spec, tensors))
    for name in (name for name in tensors if not name.startswith(left_out)):
        if role_of(name) == "table":
            table = nearest(tensors[name], *AT_LOAD["int8"])
            found |= {name: (table.codes ^ 128).view(torch.int8), f"{name}_scale": table.scales}
        else:
            found[name] = tensors[name].clone()
    return found


@torch.no_grad()
def write_int4(folder: Path, rows: Tensor, out: Path) -> None:
    """Writes the shards and their index into `out`, fitted to rows of token ids."""
    device, tensors, places = best_device(), Checkpoint(folder), dict[str, str]()
    ops = _Watcher(device, fastest_dtype(device))
    model = StreamedDecoder(
        read_spec(folder, "bfloat16" if ops.activations == torch.bfloat16 else "auto"), tensors, ops
    )

    def save(shard: str, found: dict[str, Tensor]) -> None:
        save_file({name: tensor.contiguous() for name, tensor in found.items()}, out / f"{shard}.safetensors")
        places.update(dict.fromkeys(found, f"{shard}.safetensors"))

    save("ends", _other_tensors(model))
    context = CachelessAttention(model.spec, torch.arange(rows.shape[1], device=device))
    streams = list(map(model.embedding_and_head().embed, rows.to(device)))
    for index in tqdm(range(len(model.spec.layers)), "Quantizing", unit=" layers"):
        matrices = _matrices(layer := model.layer(index))
        moments = {role: _Moments() for role in matrices}
        if isinstance(layer.mixer, SelfAttention):
            moments["mixer output"].places = layer.mixer.out_places
        ops.watched = {id(matrix): moments[role] for role, matrix in matrices.items()}
        streams = [layer(x, context) for x in streams]
        del layer, matrices
        save(f"layer-{index}", _layer_tensors(tensors, index, moments))
    (out / INDEX).write_text(json.dumps({"weight_map": places}))
