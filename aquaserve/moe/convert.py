"""Converts a routed checkpoint into an AoE one, a layer at a time, with a file for each.

A layer's result depends only on the source, the text and the settings. So an interrupted conversion resumes by
running the text through the layers that it has finished, and ends in the same files.
"""

import hashlib
import logging
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from aquaserve.calibration.text import sample_tokens
from aquaserve.calibration.writing import ESSAYS, SKETCHES
from aquaserve.config.settings import ModelConfig
from aquaserve.kernels.choose import best_device, limit_threads
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.decoder import Decoder, head_is_tied
from aquaserve.models.families.aoe import PARENTS, AoEConfig, inherited_fields
from aquaserve.models.families.registry import make_spec
from aquaserve.models.layers.feed_forward import DenseMLP, RoutedMoE
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_config
from aquaserve.models.spec import ModelSpec
from aquaserve.models.streamed import LAYERS
from aquaserve.moe.destination import Destination, open_destination
from aquaserve.moe.distil import distil, full_rank
from aquaserve.moe.factorize import Expert
from aquaserve.moe.report import Report, compare
from aquaserve.moe.streamed import StreamedModel
from aquaserve.system.errors import UserError
from aquaserve.system.machine import available_memory
from aquaserve.system.user_files import read_text
from aquaserve.system.version import __version__
from aquaserve.tokenizer.loading import load_tokenizer

log = logging.getLogger("aquaserve")

METHOD = (
    "This is aquaserve's router-seeded conversion, not the pre-training of the Autonomy-of-Experts paper. "
    "The result is a true AoE model to serve or to fine-tune, but neither faster nor better than its source."
)
REPORT = "conversion.json"
HELD_OUT = 8  # one row of text in this many is kept for the report
POOR_AGREEMENT = 0.95
REST_SCALE = 2.0**-12  # so that the seed column sets the norm
TOKENS_TO_SEED, TOKENS_TO_DISTIL = 8192, 65536


class ConversionPlan(NamedTuple):
    """What a conversion will write, worked out from the source's config and shapes before any fitting."""

    config: AoEConfig
    kept: list[str]  # the source's tensors that are copied as they are
    size: int  # of all the converted weights, in bytes
    tokens: int  # of text, unless the user says


def convert(name: str, folder: Path, out: Path, d_low: int | None, tokens: int | None, data: Path | None) -> Report:
    """Converts the model in `folder` into `out`, and reports what that cost. `name` is the user's name for it."""
    limit_threads()
    config = read_config(folder)
    spec = make_spec(config)
    if spec.selector is not None and spec.selector.by_norm:
        raise UserError(f"{name} is already an Autonomy-of-Experts model.")
    if spec.quantization:
        raise UserError(f"{name} is quantized. Convert its 16-bit original, and serve that with --quantization.")
    checkpoint = Checkpoint(folder)
    plan = _plan(name, config, spec, checkpoint, d_low)
    tokens = tokens or plan.tokens
    tokenizer = load_tokenizer(folder)
    settings = {
        "model": _digest((folder / "config.json").read_bytes() + checkpoint.fingerprint().encode()),
        "--d-low": plan.config.d_low,
        "--tokens": tokens,
        "--data": data and _digest(read_text(data).encode()),
        "aquaserve version": __version__,
    }
    with open_destination(out, settings) as destination:
        destination.check_room(plan.size + 4 * tokens + (64 << 20))  # the last for the tokenizer and the headers
        rows = _text(destination, folder, plan, tokens, data)
        held_out = torch.arange(len(rows)) % HELD_OUT == 0
        source = StreamedModel(spec, checkpoint, rows.shape[1])
        _write_weights(destination, source, plan, rows[~held_out])
        converted = StreamedModel(make_spec(plan.config), Checkpoint(out), rows.shape[1])
        report = compare(source, converted, rows[held_out])

        _write_tokenizer(destination, tokenizer, folder)
        text = {"text": data.name if data else "written by the source", "tokens_distilled_on": rows[~held_out].numel()}
        about = {"method": METHOD, "aquaserve": __version__, "model": name, "d_low": plan.config.d_low, **text}
        destination.write_json(REPORT, {**about, "held_out": asdict(report)})
        destination.write(out / "config.json", plan.config.to_json_string().encode())
    if report.agreement < POOR_AGREEMENT:
        log.warning("The norms make only %.0f%% of the routers' choices: this is a poor copy.", 100 * report.agreement)
    return report


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _plan(name: str, config: Any, spec: ModelSpec, checkpoint: Checkpoint, d_low: int | None) -> ConversionPlan:
    spec = replace(spec, tied=head_is_tied(spec, checkpoint))
    dense_model = UserError(f"{name} is a dense model. Only a routed mixture of experts can be converted.")
    if spec.selector is None:
        raise dense_model
    if spec.family not in PARENTS:
        sigmoid = spec.selector.sigmoid
        cause = "are chosen by biased sigmoids, not a softmax" if sigmoid else "have biases and a clamped gate"
        raise UserError(f"AoE can't express {name}: a {spec.family} model's experts {cause}.")
    # On the meta device, this checks every tensor's name and shape now rather than hours in, and takes no memory.
    shapes = {key: tensor.to("meta") for key, tensor in checkpoint.items() if not key.startswith(spec.unread)}
    if spec.tied:
        shapes.pop("lm_head.weight", None)
    blocks = [layer.feed_forward for layer in Decoder(spec, shapes, ReferenceBackend(torch.device("meta"))).layers]
    routed = {i: block.gate_up.outputs for i, block in enumerate(blocks) if isinstance(block, RoutedMoE)}
    dense = {i: block.gate_up.outputs for i, block in enumerate(blocks) if isinstance(block, DenseMLP)}
    if not routed:
        raise dense_model
    if len(set(routed.values())) > 1 or len(set(dense.values())) > 1:
        raise UserError(f"The layers of {name} differ in width, which an AoE checkpoint can't describe.")

    d, ffn = spec.hidden, max(routed.values())
    equal, most = round(d * ffn / (d + ffn)), next(full_rank(one) for one in blocks if isinstance(one, RoutedMoE))
    d_low = most if d_low is None else d_low
    if not 2 <= d_low <= most:
        raise UserError(f"--d-low is {d_low}, but must be from 2 to {most} for {name}. {equal} keeps its size.")

    replaced = tuple(f"{LAYERS}{i}.{block}." for i in routed for block in ("mlp", "block_sparse_moe"))
    kept = [key for key in shapes if not key.startswith(replaced) or ".shared_expert" in key]
    kept = [key for key in kept if not key.endswith("rotary_emb.inv_freq")]
    expert = d_low * (d + ffn) + 2 * d * ffn
    parameters = sum(shapes[key].numel() for key in kept) + len(routed) * spec.selector.experts * expert
    fields: dict[str, Any] = {
        **inherited_fields(config),
        "architectures": ["AoEForCausalLM"],
        "parent_type": spec.family,
        "dtype": spec.dtype,
        "tie_word_embeddings": spec.tied,
        "qk_norm": spec.layers[spec.cached_layers[0]].qk_norm,
        "num_experts": spec.selector.experts,
        "norm_topk_prob": spec.selector.renormalize,
        "balance_loss_coef": config.router_aux_loss_coef,
        "rest_scale": REST_SCALE,
        "d_low": d_low,
        "d_wide": ffn,
        "mlp_only_layers": list(dense),
    }
    if dense:
        fields["intermediate_size"] = max(dense.values())
    tokens = TOKENS_TO_SEED if d_low == most else TOKENS_TO_DISTIL
    return ConversionPlan(AoEConfig(**fields), kept, parameters * spec.dtype.itemsize, tokens)


def _text(destination: Destination, folder: Path, plan: ConversionPlan, tokens: int, data: Path | None) -> Tensor:
    """Samples at least two rows of tokens to distil on, or loads those that an interrupted run saved."""
    path = destination.scratch / "text.safetensors"
    if path.exists():
        log.info("Resuming the conversion in %s.", destination.folder)
        return load_file(path)["rows"]
    device = best_device()
    if data is None and plan.size > (torch.cuda.mem_get_info()[0] if device.type == "cuda" else available_memory()):
        raise UserError("The model doesn't fit in memory whole, so it can't write its own text. Give it --data FILE.")
    rows = sample_tokens(ModelConfig(folder), tokens, data, styles=(ESSAYS, SKETCHES))
    if len(rows) == 1:
        rows = rows[0, : rows.shape[1] // 2 * 2].view(2, -1)
    destination.write_tensors(path, {"rows": rows})
    return rows


def _write_weights(destination: Destination, source: StreamedModel, plan: ConversionPlan, rows: Tensor) -> None:
    layers, dtype = len(source.spec.layers), source.spec.dtype
    paths = [destination.folder / f"model-{i + 1:05}-of-{layers + 1:05}.safetensors" for i in range(layers + 1)]
    names = [[key for key in plan.kept if key.startswith(f"{LAYERS}{i}.")] for i in range(layers)]
    names.append([key for key in plan.kept if not key.startswith(LAYERS)])

    def expert_names(index: int) -> list[str]:
        dense = index == layers or index in plan.config.mlp_only_layers
        return [] if dense else [f"{LAYERS}{index}.mlp.{field}" for field in Expert._fields]

    def write(shard: int, new: dict[str, Tensor]) -> None:
        tensors = {key: source.tensors[key] for key in names[shard]} | new
        destination.write_tensors(paths[shard], {key: tensor.to(dtype) for key, tensor in tensors.items()})

    def convert_layer(index: int, streams: list[Tensor]) -> list[Tensor]:
        layer = source.layer(index)
        inputs, streams = source.advance(layer, streams)
        if not all(stream.isfinite().all() for stream in streams):
            raise UserError(f"Layer {index}'s activations are not finite. The model's weights may be damaged.")
        if not paths[index].exists():
            block = layer.feed_forward
            experts = distil(block, torch.cat(inputs), plan.config.d_low) if isinstance(block, RoutedMoE) else ()
            write(index, dict(zip(expert_names(index), experts, strict=True)))
        return streams

    if not paths[-1].exists():  # it is written last
        streams = source.embed(rows)
        for index in tqdm(range(layers), desc="Converting", unit=" layers"):
            streams = convert_layer(index, streams)
        write(layers, {})
    files = {key: path.name for i, path in enumerate(paths) for key in names[i] + expert_names(i)}
    destination.write_json("model.safetensors.index.json", {"metadata": {"total_size": plan.size}, "weight_map": files})


def _write_tokenizer(destination: Destination, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    # Saved rather than copied: transformers picks some tokenizers' classes by the model's type, which is changing.
    try:
        with tempfile.TemporaryDirectory() as saved:
            tokenizer.save_pretrained(saved)
            files = {path.relative_to(saved): path.read_bytes() for path in Path(saved).iterdir() if path.is_file()}
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(f"Can't save the tokenizer in {tempfile.gettempdir()}: {error}. TMPDIR can move it.") from None
    if (folder / "generation_config.json").exists():
        files[Path("generation_config.json")] = (folder / "generation_config.json").read_bytes()
    for path, content in files.items():
        destination.write(destination.folder / path, content)
