"""Granite 3 and 4."""

from dataclasses import replace

import torch

from aquaserve.kernels.layout import Recurrence
from aquaserve.models.families.llama import Llama
from aquaserve.models.families.unsupported import checked_recurrence, refuse
from aquaserve.models.spec import LayerSpec, ModelSpec


class Granite(Llama):
    """Llama with multipliers on its embeddings, scores, residuals and logits."""

    def scale(self) -> float:
        return self.config.attention_multiplier or super().scale()

    def model(self) -> ModelSpec:
        config = self.config
        return replace(
            super().model(),
            embedding_scale=config.embedding_multiplier,
            residual_scale=config.residual_multiplier,
            logit_scale=1 / config.logits_scaling,
        )


class GraniteMoe(Granite):
    """Granite 3 with routed experts."""

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), selector=self.experts(renormalize=True))


class Granite4(Granite):
    """It may have Mamba-2 layers, no RoPE, and routed experts beside a shared one."""

    implements = frozenset({"linear_attention", "mamba"})

    def layer(self, index: int) -> LayerSpec:
        config = self.config
        selector = self.experts(renormalize=True) if config.num_local_experts else None
        if self.layer_types[index] not in self.implements:
            return replace(super().layer(index), selector=selector, rotates=config.position_embedding_type == "rope")
        refuse(config.mamba_n_groups != 1, "More than one group of Mamba heads (mamba_n_groups)")
        limits = tuple(getattr(config, "time_step_limit", None) or (0, torch.inf))
        refuse(limits != (0, torch.inf), "A limit on Mamba's step (time_step_limit)")
        shape = Recurrence(False, 1, config.mamba_n_heads, config.mamba_d_state, config.mamba_d_head)
        return LayerSpec(checked_recurrence(shape, config.mamba_d_conv), selector=selector)
