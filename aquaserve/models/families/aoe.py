"""The config of an Autonomy-of-Experts checkpoint. docs/aoe.md describes the format."""

from dataclasses import replace
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from aquaserve.models.families.granite import Granite
from aquaserve.models.families.llama import KERNEL_HEAD_SIZES
from aquaserve.models.families.unsupported import refuse
from aquaserve.models.spec import LayerSpec, ModelSpec
from aquaserve.system.errors import UserError

FORMAT_VERSION = 2
# The routed families whose layers an AoE model can have around its experts.
PARENTS = ("mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "olmoe", "granitemoe", "granitemoehybrid")
NOT_INHERITED = ("model_type", "architectures", "auto_map", "transformers_version", "_name_or_path")


def inherited_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """What a routed model's config and its AoE model's have in common."""
    return {name: value for name, value in config.to_dict().items() if name not in NOT_INHERITED}


class AoEConfig(PreTrainedConfig):
    """A Llama-like decoder with self-selecting experts. Fields named as in transformers mean what they do there."""

    model_type = "aquaserve_aoe"
    keys_to_ignore_at_inference: ClassVar = ["cache", "past_key_values", "aux_loss"]  # Trainer needs a list

    def __init__(
        self,
        *,
        format_version: int = 1,  # raised to 2 if a field of that version is used
        vocab_size: int = 32000,
        hidden_size: int = 768,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 12,
        num_key_value_heads: int | None = None,
        head_dim: int | None = None,
        max_position_embeddings: int = 2048,
        rope_parameters: dict[str, Any] | None = None,
        sliding_window: int | None = None,
        rms_norm_eps: float = 1e-6,
        hidden_act: str = "silu",
        tie_word_embeddings: bool = False,
        initializer_range: float = 0.02,
        qk_norm: str | None = None,  # "head" or "layer"
        attention_bias: bool = False,
        attention_multiplier: float | None = None,  # 1/√head_dim if None
        embedding_multiplier: float = 1.0,
        residual_multiplier: float = 1.0,
        logits_scaling: float = 1.0,
        num_experts: int = 8,
        num_experts_per_tok: int = 2,
        d_low: int = 256,
        d_wide: int = 3840,
        norm_topk_prob: bool = True,  # shares are a softmax of the chosen experts' norms; if False, of all the norms
        balance_loss_coef: float = 0.01,
        mlp_only_layers: list[int] | None = None,  # these have one dense feed-forward, `intermediate_size` wide
        intermediate_size: int | None = None,
        rest_scale: float = 1.0,  # in a norm, this multiplies every column of x W_down but the first
        parent_type: str | None = None,  # all but the experts is as in this family, whose fields are among `kwargs`
        **kwargs: Any,
    ) -> None:
        if not isinstance(format_version, int) or not 1 <= format_version <= FORMAT_VERSION:
            raise UserError(
                f"This AoE checkpoint has format version {format_version!r}, and this aquaserve reads up to "
                f"{FORMAT_VERSION}. Upgrade aquaserve."
            )
        if qk_norm not in (None, "head", "layer"):
            raise UserError(f"qk_norm is {qk_norm!r}, but must be null, 'head' or 'layer'.")
        for name, size in (("num_experts", num_experts), ("d_low", d_low), ("d_wide", d_wide)):
            if not isinstance(size, int) or size < 1:
                raise UserError(f"{name} is {size!r}, but must be a whole number, at least 1.")
        if mlp_only_layers and not intermediate_size:
            raise UserError("mlp_only_layers lists dense layers, so intermediate_size must give their width.")
        if mlp_only_layers and set(mlp_only_layers) >= set(range(num_hidden_layers)):
            raise UserError("mlp_only_layers lists every layer, which leaves none with experts.")
        if not isinstance(rest_scale, int | float) or not 0 < rest_scale <= 1:
            raise UserError(f"rest_scale is {rest_scale!r}, but must be over 0 and at most 1.")
        if parent_type not in (None, *PARENTS):
            raise UserError(f"parent_type is {parent_type!r}, but must be null or one of {', '.join(PARENTS)}.")
        self.format_version = 2 if parent_type or rest_scale != 1 else format_version
        self.rest_scale = rest_scale
        self.parent_type = parent_type
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.num_key_value_heads = num_key_value_heads or num_attention_heads
        self.head_dim = head_dim or hidden_size // num_attention_heads
        self.max_position_embeddings = max_position_embeddings
        self.rope_parameters = rope_parameters or {"rope_type": "default", "rope_theta": 10000.0}
        self.sliding_window = sliding_window
        self.rms_norm_eps = rms_norm_eps
        self.hidden_act = hidden_act
        self.tie_word_embeddings = tie_word_embeddings
        self.initializer_range = initializer_range
        self.qk_norm = qk_norm
        self.attention_bias = attention_bias
        self.attention_multiplier = attention_multiplier
        self.embedding_multiplier = embedding_multiplier
        self.residual_multiplier = residual_multiplier
        self.logits_scaling = logits_scaling
        self.num_experts = num_experts
        self.num_experts_per_tok = num_experts_per_tok
        self.d_low = d_low
        self.d_wide = d_wide
        self.norm_topk_prob = norm_topk_prob
        self.balance_loss_coef = balance_loss_coef
        self.mlp_only_layers = mlp_only_layers or []
        self.intermediate_size = intermediate_size
        super().__init__(**kwargs)

    def parent_config(self, **changes: Any) -> PreTrainedConfig:
        """The config of a routed model of `parent_type` that is the same but for its experts."""
        assert self.parent_type
        return AutoConfig.for_model(self.parent_type, **inherited_fields(self) | changes)

    def with_own_experts(self, spec: ModelSpec) -> ModelSpec:
        """The same model with experts that select themselves wherever it has any."""
        own: dict[str, Any] = {"by_norm": True, "renormalize": self.norm_topk_prob, "rest_scale": self.rest_scale}
        layers = (replace(one, selector=one.selector and replace(one.selector, **own)) for one in spec.layers)
        return replace(spec, layers=tuple(layers))


class AoE(Granite):
    """Reads an AoEConfig that has no parent."""

    implements = frozenset({"sliding_window"})

    def layer(self, index: int) -> LayerSpec:
        refuse(self.head_size not in KERNEL_HEAD_SIZES, f"A head size of {self.head_size} (rather than 64, 128 or 256)")
        selector = self.experts(renormalize=self.config.norm_topk_prob)
        return replace(super().layer(index), qk_norm=self.config.qk_norm, selector=selector)


# Here rather than with the trainable model, because AutoTokenizer reads the config too, and warns of a type it lacks.
AutoConfig.register(AoEConfig.model_type, AoEConfig, exist_ok=True)
