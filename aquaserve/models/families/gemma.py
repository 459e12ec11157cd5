"""Gemma 2, and the text model of Gemma 3."""

from dataclasses import replace

import torch

from aquaserve.kernels.layout import Activation
from aquaserve.models.families.llama import Llama
from aquaserve.models.spec import LayerSpec, ModelSpec


class Gemma2(Llama):
    """It alternates windows with full attention, norms both sides of each half, and soft-caps scores and logits."""

    implements = frozenset({"sliding_window", "gelu_pytorch_tanh", "attn_logit_softcapping", "final_logit_softcapping"})

    def scale(self) -> float:
        return self.config.query_pre_attn_scalar**-0.5

    def softcap(self) -> float:
        return float(self.config.attn_logit_softcapping or 0)

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), norms="both")

    def model(self) -> ModelSpec:
        config = self.config
        return replace(
            super().model(),
            embedding_scale=float(torch.tensor(config.hidden_size**0.5).to(self.dtype)),  # rounded, as in training
            logit_cap=config.final_logit_softcapping or 0.0,
            activation=Activation.GELU if config.hidden_activation == "gelu_pytorch_tanh" else Activation.SILU,
            gain_offset=1.0,
        )


class Gemma3(Gemma2):
    """It normalizes each head's query and key in place of capping their scores."""

    implements = Gemma2.implements - {"attn_logit_softcapping"}

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), qk_norm="head")
