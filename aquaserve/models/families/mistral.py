"""Mistral, Ministral and Mixtral."""

from dataclasses import replace

from aquaserve.models.families.llama import Llama
from aquaserve.models.spec import LayerSpec


class Mistral(Llama):
    """Llama with a sliding window, in all layers or in those that `layer_types` names."""

    implements = frozenset({"sliding_window"})


class Mixtral(Mistral):
    """Mistral with routed experts."""

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), selector=self.experts(renormalize=True))
