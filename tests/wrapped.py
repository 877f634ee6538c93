"""Tiny random models with towers, laid out as the real checkpoints are."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny

TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "pad_token_id": 0,
}
_EYE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_EYE = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "qwen3_5_moe": {
        "text_config": {
            # On a CPU, vLLM has neither Gated DeltaNet nor multimodal rotary embeddings.
            "layer_types": ["full_attention"] * 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": _ROPE | {"partial_rotary_factor": 0.25},
        },
        "vision_config": _QWEN_EYE,
    },
    "qwen3_vl": {
        "text_config": {
            "rope_parameters": _ROPE | {"mrope_section": [8, 4, 4], "mrope_interleaved": True}
        },
        "vision_config": _QWEN_EYE | {"deepstack_visual_indexes": [0]},
    },
    "gemma3": {
        "text_config": _WINDOWS,
        "vision_config": _EYE | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": {
            "num_hidden_layers": 4,
            "sliding_window": 16,
            "layer_types": _WINDOWS["layer_types"] * 2,
            "global_head_dim": 64,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": tiny.VOCABULARY,
            "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 30.0,
        },
        "vision_config": _EYE
        | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64},
    },
    "mistral3": {
        "text_config": {"model_type": "mistral", "sliding_window": None},
        "vision_config": _EYE | {"model_type": "pixtral", "head_dim": 16, "image_size": 28},
        "tie_word_embeddings": False,
    },
}
# With the heads of the real ones, which vLLM's kernels need.
HYBRID = {
    "text_config": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
        "mamba_ssm_dtype": "float32",
        "rope_parameters": _ROPE
        | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True},
    },
    "vision_config": _QWEN_EYE,
}


def model(family, seed=0):
    """Its weights are large, so that a mistake shows."""
    own = HYBRID if family == "qwen3_5" else FAMILIES[family]
    settings = own | {"text_config": TEXT | own["text_config"]}
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    torch.manual_seed(seed)
    made = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in made.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # slow decays, so that states matter
                parameter.uniform_(-5, 1)
    return made.eval()


def save(folder, family, seed=0):
    model(family, seed).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    if family.startswith("qwen3_5"):
        add_tensors(folder, {"mtp.fc.weight": torch.randn(64, 128).bfloat16()})
    return folder


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def tensors(folder):
    return load_file(folder / "model.safetensors")


def add_tensors(folder, added, without=()):
    kept = {name: t.clone() for name, t in tensors(folder).items() if name not in without}
    save_file(kept | added, folder / "model.safetensors", {"format": "pt"})
