"""Phi-3 and Phi-4."""

from aquaserve.models.families.llama import Llama


class Phi3(Llama):
    """Llama with fused matrices, and perhaps a window, LongRoPE, or RoPE on a part of each head."""

    implements = frozenset({"sliding_window", "partial_rotary_factor"})
