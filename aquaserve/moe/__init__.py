"""Autonomy-of-Experts models for training. Importing this package teaches transformers' Auto classes to load them.

The two names below are public, and keep working in later releases. The modules are private.
"""

from transformers import AutoModelForCausalLM

from aquaserve.models.families.aoe import AoEConfig
from aquaserve.moe.model import AoEForCausalLM

__all__ = ["AoEConfig", "AoEForCausalLM"]

AutoModelForCausalLM.register(AoEConfig, AoEForCausalLM, exist_ok=True)
