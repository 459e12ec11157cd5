"""OLMo 2, OLMo 3 and OLMoE. Each normalizes queries and keys across all heads."""

from dataclasses import replace

from aquaserve.models.families.llama import Llama
from aquaserve.models.spec import LayerSpec


class Olmo2(Llama):
    """It normalizes each half's output, and not its input."""

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), qk_norm="layer", norms="outputs")


class Olmo3(Olmo2):
    """Most of its layers have a window, and only the others scale their RoPE."""

    implements = frozenset({"sliding_window"})


class Olmoe(Llama):
    """It has routed experts."""

    def layer(self, index: int) -> LayerSpec:
        selector = self.experts(renormalize=self.config.norm_topk_prob)
        return replace(super().layer(index), qk_norm="layer", selector=selector)
