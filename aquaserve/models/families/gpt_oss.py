"""gpt-oss."""

from dataclasses import replace

from aquaserve.kernels.layout import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation
from aquaserve.models.families.llama import Llama
from aquaserve.models.families.unsupported import refuse
from aquaserve.models.spec import LayerSpec, ModelSpec


class GptOss(Llama):
    """It alternates windows with full attention, has learned sinks, and clamps the activations of its experts."""

    implements = frozenset({"sliding_window"})

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), selector=self.experts(renormalize=True), learned_sinks=True)

    def model(self) -> ModelSpec:
        for field, usual in (("swiglu_limit", CLAMPED_LIMIT), ("swiglu_alpha", CLAMPED_SLOPE)):
            refuse(getattr(self.config, field, usual) != usual, f"A {field} other than {usual}")
        return replace(super().model(), activation=Activation.CLAMPED)
