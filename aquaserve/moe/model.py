"""The AoE decoder as a transformers model.

Its modules only own the parameters. The arithmetic is that of `models.decoder.Layer`, which is bound to them afresh in
each pass, so what trains is what is served.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel, initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.utils import can_return_tuple

from aquaserve.models.decoder import Layer
from aquaserve.models.families.aoe import AoEConfig
from aquaserve.models.families.registry import make_spec
from aquaserve.models.layers.attention import batch_attention
from aquaserve.models.layers.context import Context
from aquaserve.models.layers.weights import Weights
from aquaserve.models.spec import ModelSpec
from aquaserve.moe.backend import TrainingBackend
from aquaserve.moe.parameters import AoEExperts, Gain, layer_parts
from aquaserve.moe.selection import Selection, balance_loss

# transformers renamed this field in the course of version 5.
_CACHE = "cache" if any(field.name == "cache" for field in fields(MoeCausalLMOutputWithPast)) else "past_key_values"


class AoELayer(GradientCheckpointingLayer):
    """The parameters of one decoder layer, which `forward` runs through `models.decoder.Layer`."""

    def __init__(self, spec: ModelSpec, index: int, parts: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x: Tensor, attention: Context) -> tuple[Tensor, ...]:
        """Returns the residual stream, and then a Selection's fields if the layer has experts."""
        ops = TrainingBackend(x.device, x.dtype)
        weights = Weights(dict(self.named_parameters(f"model.layers.{self.index}")), ops, self.spec, x.dtype)
        x = Layer(self.index, self.spec, weights)(x, attention)
        return x, *(ops.latest or ())


class AoEForCausalLM(PreTrainedModel, GenerationMixin):
    """A causal language model whose experts select themselves (arXiv 2501.13074)."""

    config_class = AoEConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["AoELayer"]
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: AoEConfig) -> None:
        super().__init__(config)
        with torch.device("cpu"):  # transformers builds models on the meta device, where RoPE's table has no values
            self.spec = spec = make_spec(config)
        self.model: Any = nn.Module()
        self.model.embed_tokens = nn.Embedding(spec.vocab, spec.hidden)
        self.model.layers = nn.ModuleList(AoELayer(spec, *layer) for layer in enumerate(layer_parts(config, spec)))
        self.model.norm = Gain(spec)
        self.lm_head = nn.Linear(spec.hidden, spec.vocab, bias=False)
        self.loss_type = "ForCausalLM"
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, AoEExperts):
            # W_down and W_up multiply. Both at 0.02, the gate would start near 0, and the norms near one another.
            for weight in module.parameters(recurse=False):
                initialization.normal_(weight, std=weight.shape[2] ** -0.5)
        elif isinstance(module, Gain):
            initialization.constant_(module.weight, 1 - module.offset)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.model.embed_tokens = value

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """Runs the model, with the arguments of any causal language model in transformers.

        With `labels`, `aux_loss` is the balance loss, averaged over the expert layers. In training mode `loss`
        includes it, times `config.balance_loss_coef`. `router_logits` are each expert layer's norms, [B·L, E].
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        x = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if self.training and torch.is_grad_enabled() and any(one.gradient_checkpointing for one in self.model.layers):
            cache = None  # a layer that runs twice would write to it twice
        elif cache is None and (not (self.training or self.spec.recurrence) if use_cache is None else use_cache):
            cache = DynamicCache()
        attention = batch_attention(self.spec, x, attention_mask, position_ids, cache)

        shape, x = x.shape, x.flatten(0, 1) * self.spec.embedding_scale
        states, selections = [], []
        for layer in self.model.layers:
            if output_hidden_states:
                states.append(x.view(shape))
            x, *selection = layer(x, attention)
            if selection:
                selections.append(Selection(*selection))
        x = self.model.norm(x).view(shape)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(x[:, kept]) * self.spec.logit_scale

        loss = balance = None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.shape[-1], **kwargs)
            balance = _mean_balance_loss(selections, attention_mask, x)
            if self.training:
                # When gradients accumulate over several batches, `loss` is only this batch's part of their mean.
                items = kwargs.get("num_items_in_batch")
                part = 1 if items is None else (labels[:, 1:] != -100).sum() / items
                loss = loss + self.config.balance_loss_coef * part * balance
        return MoeCausalLMOutputWithPast(
            loss=loss,
            aux_loss=balance,
            logits=logits,
            hidden_states=(*states, x) if output_hidden_states else None,
            router_logits=tuple(selection.scores for selection in selections) if output_router_logits else None,
            **{_CACHE: cache},
        )


def _mean_balance_loss(selections: list[Selection], mask: Tensor | None, x: Tensor) -> Tensor:
    rows, length, _ = x.shape
    real = mask[:, -length:] if mask is not None and mask.dim() == 2 else x.new_ones(rows, length)
    return torch.stack([balance_loss(selection, real.flatten().bool()) for selection in selections]).mean()
