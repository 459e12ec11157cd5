"""Which of a checkpoint's tensors are worth quantizing, and what each one multiplies."""

import re
from typing import Literal

from aquaserve.kernels.quantized import Grid
from aquaserve.models.quantization.scheme import AT_LOAD, Scheme

Role = Literal["table", "mixer input", "mixer output", "gate and up", "down", "shared gate and up", "shared down"]

_UP, _DOWN = "gate_proj|up_proj|gate_up_proj|input_linear|w1|w3|w_p", "down_proj|output_linear|w2|w_o"
# Routers, the W_down that stands for them in AoE, and a recurrent layer's gates are small and sensitive, and have none.
_ROLES: tuple[tuple[Role, str], ...] = (
    ("table", r"(model\.embed_tokens|lm_head)"),
    ("mixer input", r".*\.(q_proj|k_proj|v_proj|qkv_proj|in_proj|in_proj_qkvz|in_proj_qkv|in_proj_z)"),
    ("mixer output", r".*\.(o_proj|out_proj)"),
    ("shared gate and up", rf".*\.shared_\w+\.({_UP})"),
    ("shared down", rf".*\.shared_\w+\.({_DOWN})"),
    ("gate and up", rf".*\.({_UP})"),
    ("down", rf".*\.({_DOWN})"),
)


def role_of(name: str) -> Role | None:
    module = name.removesuffix(".weight")
    return next((role for role, pattern in _ROLES if re.fullmatch(pattern, module)), None)


def form_at_load(scheme: Scheme | None, name: str) -> tuple[Grid, int] | None:
    """The grid and group that a 16-bit tensor is rounded to, if any.

    The embedding and the head take 8 bits beside integer weights, and stay as they are beside FP8, as in vLLM.
    """
    if not (scheme and scheme.at_load and (role := role_of(name))):
        return None
    if role == "table":
        return None if scheme.grid == Grid.FP8 else AT_LOAD["int8"]
    return scheme.grid, scheme.group


def bits_at_load(scheme: Scheme | None, name: str) -> float | None:
    form = form_at_load(scheme, name)
    return form and form[0].bits + (16 / form[1] if form[1] else 0)


def expected_bits(scheme: Scheme | None, name: str) -> float | None:
    """The bits a weight that a config implies for one of the 16-bit model's tensors. None if it is not quantized."""
    if not scheme or scheme.at_load:
        return bits_at_load(scheme, name)
    module = name.removesuffix(".weight")
    left = role_of(name) in (None, "table") or any(re.match(pattern, module) for pattern in scheme.ignored)
    return None if left else scheme.bits
