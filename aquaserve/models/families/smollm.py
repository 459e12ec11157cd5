"""SmolLM3."""

from dataclasses import replace

from aquaserve.models.families.llama import Llama
from aquaserve.models.spec import LayerSpec


class SmolLM3(Llama):
    """Llama in which some layers have no RoPE."""

    implements = frozenset({"sliding_window"})

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), rotates=bool(self.config.no_rope_layers[index]))
