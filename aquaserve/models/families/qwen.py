"""Qwen2 and Qwen3, and the hybrids: Qwen3-Next and Qwen3.5."""

from dataclasses import replace

from aquaserve.kernels.layout import Recurrence
from aquaserve.models.families.llama import Llama
from aquaserve.models.families.unsupported import ACTIVATIONS, checked_recurrence, refuse
from aquaserve.models.spec import LayerSpec, ModelSpec


class Qwen2(Llama):
    """Its later layers may have a window."""

    implements = frozenset({"sliding_window"})


class Qwen3(Qwen2):
    """It normalizes each head's query and key."""

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), qk_norm="head")


class Qwen3Moe(Qwen3):
    """Qwen3 with routed experts."""

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), selector=self.experts(renormalize=self.config.norm_topk_prob))


class Qwen35(Llama):
    """Most layers follow the gated delta rule, and the rest gate their attention. For text, multimodal RoPE is RoPE."""

    implements = frozenset({"partial_rotary_factor", "mrope_section", "linear_attention"})

    def layer(self, index: int) -> LayerSpec:
        config = self.config
        if self.layer_types[index] != "linear_attention":
            refuse(getattr(config, "attn_output_gate", True) is False, "Attention with no gate (attn_output_gate)")
            return replace(super().layer(index), qk_norm="head", gates_output=True)
        gate = getattr(config, "output_gate_type", "silu")
        refuse(gate not in ACTIVATIONS, f"The output_gate_type {gate!r}")
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        shape = Recurrence(True, *heads, config.linear_key_head_dim, config.linear_value_head_dim)
        return LayerSpec(checked_recurrence(shape, config.linear_conv_kernel_dim))

    def model(self) -> ModelSpec:
        return replace(super().model(), gain_offset=1.0, unread=("mtp.",))


class Qwen35Moe(Qwen35):
    """Qwen3.5 with routed experts beside a shared one. Qwen3-Next differs only in the layout of its weights."""

    def layer(self, index: int) -> LayerSpec:
        selector = self.experts(renormalize=getattr(self.config, "norm_topk_prob", True))
        return replace(super().layer(index), selector=selector)
