"""What a conversion gained and lost, measured by running both models over text that it did not learn from."""

import math
from dataclasses import dataclass
from functools import partial
from statistics import mean

import torch
from torch import Tensor
from tqdm import tqdm

from aquaserve.kernels.layout import Matrix, Product
from aquaserve.models.decoder import Decoder, Layer, head_is_tied
from aquaserve.models.layers.early_stopping import stop_early
from aquaserve.models.layers.feed_forward import AutonomousMoE, MoELayer, RoutedMoE
from aquaserve.moe.streamed import StreamedModel

LOGIT_ROWS = 128
STOPPING_TOKENS = 512


@dataclass(frozen=True)
class ModelMetrics:
    """The quality, expert balance and cost of one model: the source or the converted one."""

    perplexity: float
    busiest_load: float  # a layer's busiest expert's tokens over its average expert's; the mean over the layers
    load_entropy: float  # of a layer's loads, as a share of the most that it can be; the mean over the layers
    parameters: int
    multiply_adds: int  # a token, with weights: attention over the context comes on top, and is the same for both
    expert_multiply_adds: int  # the part of those in the expert layers, choosing included


@dataclass(frozen=True)
class Report:
    """A converted model compared with its source on held-out text. It prints as a table."""

    tokens: int
    source: ModelMetrics
    converted: ModelMetrics
    kl: float  # of the converted model's predictions from the source's, in nats a token
    agreement: float  # the share of a router's choices that the norms make too, given the same input
    agreement_end_to_end: float  # the same, with each model running on its own activations
    seed_share: float  # the seed column's part of a chosen expert's squared norm

    def __str__(self) -> str:
        def row(label: str, name: str, form: str) -> str:
            old, new = getattr(self.source, name), getattr(self.converted, name)
            return f"{label:34}{old:>15{form}}{new:>15{form}}{new / old - 1 if old else 0:>+10.1%}"

        return "\n".join(
            [
                f"{f'On {self.tokens:,} held-out tokens':34}{'source':>15}{'converted':>15}",
                row("perplexity", "perplexity", ".3f"),
                row("parameters", "parameters", ","),
                row("multiply-adds a token", "multiply_adds", ","),
                row("  in the expert layers", "expert_multiply_adds", ","),
                row("busiest expert's load / average", "busiest_load", ".2f"),
                row("entropy of the loads (1 is even)", "load_entropy", ".3f"),
                f"{'KL divergence from the source':49}{self.kl:>15.4f}",
                f"{'same experts chosen, given the same input':49}{self.agreement:>15.2%}",
                f"{'same experts chosen, end to end':49}{self.agreement_end_to_end:>15.2%}",
                f"{'share of the squared norm in the seed column':49}{self.seed_share:>15.3%}",
            ]
        )


def _multiply_adds(product: Product) -> int:
    return product.matrix.data[: product.active or None].numel()


def _saved_by_stopping(block: AutonomousMoE, x: Tensor) -> int:
    """The multiply-adds with W_down that a server spares itself for the average token of `x`."""
    assert isinstance(block.w_down, Matrix)
    w_down = block.w_down.data.unflatten(0, (block.selector.experts, -1))
    if not (early := stop_early(block.ops, w_down, block.selector, block.ops.pack)):
        return 0
    early.choose(block.ops, x[:STOPPING_TOKENS], block.selector)
    return round(early.stopped_share() * w_down.numel()) - early.probe.data.numel()


class _ModelRun:
    """Runs the text through one model a layer at a time, and counts its parameters and multiply-adds."""

    def __init__(self, model: StreamedModel, rows: Tensor) -> None:
        self.model, self.streams = model, model.embed(rows)
        self.loads: list[Tensor] = []
        self.parameters = sum(tensor.numel() for tensor in model.tensors.values())
        if "lm_head.weight" in model.tensors and head_is_tied(model.spec, model.tensors):
            self.parameters -= model.spec.vocab * model.spec.hidden
        self.multiply_adds, self.expert_multiply_adds = model.spec.vocab * model.spec.hidden, 0

    def advance(self, layer: Layer) -> list[Tensor]:
        """Runs one layer, and returns its feed-forward's inputs."""
        model, block = self.model, layer.feed_forward
        inputs, self.streams = model.advance(layer, self.streams)
        used = sum(map(_multiply_adds, block.products()))
        if isinstance(block, AutonomousMoE):
            used -= _saved_by_stopping(block, torch.cat(inputs))
        if isinstance(block, MoELayer):
            self.expert_multiply_adds += used
        self.multiply_adds += used + sum(map(_multiply_adds, layer.mixer.products()))
        return inputs

    def metrics(self, nll: float) -> ModelMetrics:
        shares = torch.stack(self.loads).double()
        shares /= shares.sum(1, keepdim=True)
        experts = shares.shape[1]
        entropy = float(torch.special.entr(shares).sum(1).mean()) / math.log(experts) if experts > 1 else 1.0
        busiest = experts * float(shares.amax(1).mean())
        return ModelMetrics(
            math.exp(nll), busiest, entropy, self.parameters, self.multiply_adds, self.expert_multiply_adds
        )


def _choose(block: RoutedMoE | AutonomousMoE, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the chosen experts, bool [T, E], and the first column's share of each one's squared norm."""
    if isinstance(block, RoutedMoE):
        choice = block.ops.select(scored := block.ops.linear(x, block.router), block.selector)
    else:
        scored, choice = block.choose(x)
    experts = choice.experts.long()
    squares = scored.unflatten(1, (block.selector.experts, -1)).take_along_dim(experts[..., None], 1).float().square()
    squares[..., 1:] *= block.selector.rest_scale**2
    chosen = experts.new_zeros(len(x), block.selector.experts, dtype=torch.bool).scatter(1, experts, True)
    return chosen, squares[..., 0] / squares.sum(2).clamp(min=1e-30)


def _sum_losses(heads: list[Decoder], row: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """Sums each model's negative log-likelihood and the KL divergence over `row`: tokens and both final streams."""
    ids, *streams = row
    sums = torch.zeros(3, dtype=torch.float64, device=ids.device)
    for targets, *parts in zip(
        ids[1:, None].long().split(LOGIT_ROWS), *(x[:-1].split(LOGIT_ROWS) for x in streams), strict=True
    ):
        old, new = (head.logits(x).float().log_softmax(1) for head, x in zip(heads, parts, strict=True))
        sums += torch.stack(
            [-old.gather(1, targets).sum(), -new.gather(1, targets).sum(), (old.exp() * (old - new)).sum()]
        )
    return sums


def compare(source: StreamedModel, converted: StreamedModel, rows: Tensor) -> Report:
    old, new = _ModelRun(source, rows), _ModelRun(converted, rows)
    agreement, end_to_end, seed_share = [], [], []

    def choose(block: RoutedMoE | AutonomousMoE, inputs: list[Tensor]) -> list[Tensor]:
        return [torch.cat(part) for part in zip(*source.map_rows(partial(_choose, block), inputs), strict=True)]

    for index in tqdm(range(len(source.spec.layers)), desc="Measuring", unit=" layers"):
        routed, autonomous = source.layer(index), converted.layer(index)
        old_inputs, new_inputs = old.advance(routed), new.advance(autonomous)
        if isinstance(routed.feed_forward, RoutedMoE) and isinstance(autonomous.feed_forward, AutonomousMoE):
            by_router, _ = choose(routed.feed_forward, old_inputs)
            by_norm, shares = choose(autonomous.feed_forward, new_inputs)
            agreement.append(float(choose(autonomous.feed_forward, old_inputs)[0][by_router].float().mean()))
            end_to_end.append(float(by_norm[by_router].float().mean()))
            seed_share.append(float(shares.mean()))
            old.loads.append(by_router.sum(0))
            new.loads.append(by_norm.sum(0))
        del routed, autonomous  # or the next two would be loaded beside them

    texts = list(zip(rows.to(source.device), old.streams, new.streams, strict=True))
    sums = source.map_rows(partial(_sum_losses, [source.embedding_and_head(), converted.embedding_and_head()]), texts)
    old_nll, new_nll, kl = (torch.stack(sums).sum(0) / rows[:, 1:].numel()).tolist()
    metrics = old.metrics(old_nll), new.metrics(new_nll)
    return Report(rows.numel(), *metrics, kl, mean(agreement), mean(end_to_end), mean(seed_share))
