"""Writing a workload's model, with random weights and a tokenizer, and its prompts."""

import dataclasses
import json
import math
import random
import string
from pathlib import Path
from typing import Any

from workloads import DELTA_DIM, EOS, PAD, Shape, Workload

PROMPT_ROWS = 4096
RESIDUAL_WRITERS = (
    *("o_proj.weight", "out_proj.weight", "down_proj.weight"),
    *("experts.down_proj", "per_layer_projection.weight"),
)
GEMMA_LOGIT_CAP = 30.0


def write(workload: Workload, folder: Path) -> None:
    """Write the workload's `model` and `prompts.jsonl` into `folder`."""
    separator = " "
    if isinstance(workload.model, Shape):
        _write_model(workload, workload.model, folder / "model")
        if workload.model.delta_heads:
            words, separator = _write_letter_tokenizer(folder / "model"), ""
        else:
            words = _write_tokenizer(folder / "model")
    else:
        words = _copy_pretrained(workload.model, folder / "model")
    generator = random.Random(0)
    lengths = (generator.uniform(0.75, 1.25) * workload.prompt_tokens for _ in range(PROMPT_ROWS))
    texts = (separator.join(generator.choices(words, k=round(length))) for length in lengths)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": t}) + "\n" for t in texts))


def _copy_pretrained(name: str, folder: Path) -> list[str]:
    """Returns words that are one token each."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = None  # so that every framework takes the prompts as they are
    tokenizer.save_pretrained(folder)
    texts = tokenizer.batch_decode([[token] for token in range(3000)])
    return [text[1:] for text in texts if text[:1] == " " and text[1:].isalpha()]


def _write_model(workload: Workload, shape: Shape, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    special = {"bos_token_id": None, "pad_token_id": PAD, "eos_token_id": EOS}
    config = AutoConfig.for_model(**_settings(shape), **special, max_position_embeddings=16384)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config)
        # Channel 0 of the residual stream is made constant, and it alone drives the EOS logit.
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        head[EOS] = 0
        table[:, 0] = 0.5
        for name, weight in model.named_parameters():
            if name.endswith(RESIDUAL_WRITERS):
                transposed = shape.model_type == "gpt_oss" and weight.ndim == 3
                (weight.mT if transposed else weight)[..., 0, :] = 0
            if shape.model_type == "gemma4_text" and name.endswith("q_norm.weight"):
                weight /= len(weight) ** 0.5  # nothing else scales its attention scores
        for name, module in model.named_modules():
            if name.endswith("mlp.router"):
                module.register_forward_pre_hook(_balance)
        text = torch.randint(PAD, (8, workload.prompt_tokens + min(workload.response_tokens, 512)))
        states = model.base_model(text)[0][:, workload.prompt_tokens :].flatten(0, 1)

        def capped(logits: torch.Tensor) -> torch.Tensor:
            cap = getattr(config, "final_logit_softcapping", None)
            return cap * (logits / cap).tanh() if cap else logits

        logits = capped(states @ head.T)
        logits[:, EOS] = -math.inf
        drive, rest = states[:, 0], logits.logsumexp(-1)
        # Newton's method on the log of the mean stopping probability.
        gain = (rest.mean() - math.log(workload.response_tokens)) / drive.mean()
        for _ in range(30):
            stop = (capped(gain * drive) - rest).sigmoid()
            slope = (stop * (1 - stop) * drive).mean() / stop.mean()
            gain -= (stop.mean() * workload.response_tokens).log() / slope
        head[EOS, 0] = gain
    if shape.delta_heads:
        model = _with_vision_tower(model)
    model.bfloat16().save_pretrained(folder)


def _balance(router: Any, inputs: tuple[Any, ...]) -> None:
    """Set a router's bias so that it uses all its experts about equally, as the floor assumes."""
    router.bias.copy_(-router.weight @ inputs[0].flatten(0, -2).mean(0))


def _settings(shape: Shape) -> dict[str, Any]:
    """Return the shape as the arguments of transformers' config."""
    sizes = dataclasses.asdict(shape)
    settings = {name: sizes[name] for name in list(sizes)[: list(sizes).index("experts")]}
    if shape.experts:
        count = "num_local_experts" if shape.model_type == "gpt_oss" else "num_experts"
        settings |= {count: shape.experts, "num_experts_per_tok": shape.active_experts}
        settings["moe_intermediate_size"] = shape.intermediate_size
    if shape.window:
        kinds = map(shape.is_full, range(shape.num_hidden_layers))
        settings["layer_types"] = [f"{'full' if full else 'sliding'}_attention" for full in kinds]
        settings["sliding_window"] = shape.window
    if shape.model_type == "gemma4_text":
        settings |= {
            "global_head_dim": shape.full_head_dim,
            "num_kv_shared_layers": shape.kv_shared_layers,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": shape.per_layer_dim,
            "vocab_size_per_layer_input": shape.vocab_size,
            "final_logit_softcapping": GEMMA_LOGIT_CAP,
        }
    return settings | (_hybrid_settings(shape) if shape.delta_heads else {})


def _hybrid_settings(shape: Shape) -> dict[str, object]:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return {
        "full_attention_interval": shape.full_interval,
        "linear_num_key_heads": shape.delta_heads,
        "linear_num_value_heads": shape.delta_heads,
        "linear_key_head_dim": DELTA_DIM,
        "linear_value_head_dim": DELTA_DIM,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    }


def _with_vision_tower(text_model: Any) -> Any:
    """Return a Qwen3.5 in the class of its published checkpoints, the only one that vLLM serves."""
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    text = text_model.config
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
    config = Qwen3_5Config(
        text_config=text.to_dict(),
        vision_config=tower | {"out_hidden_size": text.hidden_size},
        tie_word_embeddings=text.tie_word_embeddings,
    )
    with text_model.device:
        whole = Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model = text_model.model
    whole.lm_head = text_model.lm_head
    return whole


def _write_tokenizer(folder: Path) -> list[str]:
    """Returns words that are one token each."""
    import tokenizers

    words = [f"t{i}" for i in range(PAD)]
    ids = {word: i for i, word in enumerate([*words, "<pad>", "<eos>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="t0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    _save_tokenizer(backend, folder)
    return words


def _write_letter_tokenizer(folder: Path) -> list[str]:
    """Write a byte-level BPE without merges, and return letters, which are one token each.

    For a Qwen3.5, transformers rebuilds any tokenizer as a byte-level BPE.
    """
    import tokenizers

    names = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names += [f"t{i}" for i in range(len(names), PAD)]
    ids = {name: i for i, name in enumerate([*names, "<pad>", "<eos>"])}
    _save_tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges=[])), folder)
    return list(string.ascii_letters)


def _save_tokenizer(backend: Any, folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
    )
    wrapped.save_pretrained(folder)
