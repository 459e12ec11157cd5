"""GLM-4.5, and the later models of its type."""

from dataclasses import replace

from aquaserve.models.families.llama import Llama
from aquaserve.models.families.unsupported import refuse
from aquaserve.models.spec import LayerSpec, ModelSpec


class Glm4Moe(Llama):
    """It rotates half of each head, and routes by sigmoid beside a shared expert."""

    implements = frozenset({"partial_rotary_factor"})

    def layer(self, index: int) -> LayerSpec:
        config = self.config
        selector = self.experts(renormalize=config.norm_topk_prob, sigmoid=True)
        return replace(super().layer(index), qk_norm="head" if config.use_qk_norm else None, selector=selector)

    def model(self) -> ModelSpec:
        config = self.config
        refuse(config.topk_group < config.n_group, "Routing within groups of experts (n_group)")
        drafts = range(getattr(config, "num_nextn_predict_layers", 0) or 0)  # they follow the last layer
        unread = tuple(f"model.layers.{config.num_hidden_layers + i}." for i in drafts)
        return replace(super().model(), routed_scale=config.routed_scaling_factor, unread=unread)
