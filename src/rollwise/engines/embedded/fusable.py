"""Which models have a fused decode step, and how their layers differ from Llama's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollwise.kernels.fused_kernels import CLAMPED_ALPHA, CLAMPED_LIMIT
from rollwise.model.support import AttentionLayer


@dataclass(frozen=True)
class Family:
    """What cannot be read off the modules of a family's layers."""

    activation: str = "silu"  # as the kernels name it
    zero_centred_norms: bool = False  # they scale by 1 + weight
    gated_attention: bool = False  # each query head is followed by the gate of its output
    rotary: str = "plain"  # or "multimodal", on a part of each head, or "by layer type"


QWEN3_5 = Family(zero_centred_norms=True, gated_attention=True, rotary="multimodal")
# By the name of the model's folder in transformers.
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), Family()),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), Family()),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QWEN3_5),
    "gemma3": Family("gelu", zero_centred_norms=True, rotary="by layer type"),
    "gemma4": Family("gelu", rotary="by layer type"),
    "gpt_oss": Family(),
}
ACTIVATIONS = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}  # by their names in configs
UNSUPPORTED_SETTINGS = ("mlp_bias", "quantization_config", "enable_moe_block", "attention_k_eq_v")


def family_of(model: Any) -> Family | None:
    """Return the model's family, if it is a text model in transformers' own code for one."""
    base = model.base_model
    by_module = {f"transformers.models.{n}.modeling_{n}": FAMILIES[n] for n in FAMILIES}
    return by_module.get(type(base).__module__) if hasattr(base, "layers") else None


def can_fuse(model: Any, layers: Sequence[AttentionLayer]) -> bool:
    """Return whether the fused kernels compute exactly this model's architecture."""
    family, config = family_of(model), model.config
    if family is None or any(getattr(config, name, False) for name in UNSUPPORTED_SETTINGS):
        return False
    base = model.base_model
    if family.rotary == "plain" and 2 * len(base.rotary_emb.inv_freq) != layers[0].key_dim:
        return False
    if family.gated_attention and config.attention_bias:  # the gates would get none
        return False
    if config.model_type == "gpt_oss":
        experts = base.layers[0].mlp.experts
        return (experts.alpha, experts.limit) == (CLAMPED_ALPHA.value, CLAMPED_LIMIT.value)
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    return ACTIVATIONS.get(activation) == family.activation
