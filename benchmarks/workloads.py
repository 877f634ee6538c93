"""Benchmark workloads that need no download: a model with random weights, and prompts.

    python benchmarks/workloads.py math FOLDER

The model ends its response at each token with a fixed probability, so lengths are geometric,
with the long tail of real rollouts, in any engine. Train it at a rate of 1e-9: the optimizer
does all its work and the lengths stay as they are.
"""

import hashlib
import json
import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

VOCABULARY = 151936
PAD, EOS = VOCABULARY - 2, VOCABULARY - 1
PROMPT_ROWS = 1024


@dataclass(frozen=True)
class Workload:
    hidden: int
    intermediate: int
    prompt_tokens: int  # the mean; lengths are uniform within a quarter of it
    response_tokens: int  # the mean, if there were no cap
    max_tokens: int
    layers: int = 28
    prompts: int = 32
    samples: int = 8


WORKLOADS = {
    "math": Workload(1024, 3072, 128, 300, 1024),  # the shape of Qwen3-0.6B
    "context": Workload(2048, 6144, 1536, 150, 512),  # the shape of Qwen3-1.7B
    "smoke": Workload(64, 128, 16, 6, 12, layers=2, prompts=2, samples=4),
}


def coin(completions: list[str]) -> list[float]:
    """A reward under which almost every group has an advantage, so that none is skipped."""
    return [float(hashlib.sha1(text.encode()).digest()[0] % 2) for text in completions]


def write(workload: Workload, folder: Path) -> None:
    _write_model(workload, folder / "model")
    _write_tokenizer(folder / "model")
    generator = random.Random(0)
    lengths = (generator.uniform(0.75, 1.25) * workload.prompt_tokens for _ in range(PROMPT_ROWS))
    texts = (" ".join(f"t{i}" for i in generator.choices(range(PAD), k=round(n))) for n in lengths)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": t}) + "\n" for t in texts))


def _write_model(workload: Workload, folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, Qwen3Config

    config = Qwen3Config(
        hidden_size=workload.hidden,
        intermediate_size=workload.intermediate,
        num_hidden_layers=workload.layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=VOCABULARY,
        max_position_embeddings=16384,
        tie_word_embeddings=True,
        pad_token_id=PAD,
        eos_token_id=EOS,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config)
        # Channel 0 of the residual stream is made constant, and it alone drives the EOS logit.
        table = model.get_input_embeddings().weight
        table[EOS] = 0
        table[:, 0] = 0.5
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight[0] = 0
        text = torch.randint(PAD, (8, workload.prompt_tokens + workload.response_tokens))
        states = model.base_model(text)[0][:, workload.prompt_tokens :].flatten(0, 1)
        drive, rest = states[:, 0], (states @ table[:EOS].T).logsumexp(-1)
        # Newton's method on the log of the mean stopping probability.
        gain = (rest.mean() - math.log(workload.response_tokens)) / drive.mean()
        for _ in range(30):
            stop = (gain * drive - rest).sigmoid()
            slope = (stop * (1 - stop) * drive).mean() / stop.mean()
            gain -= (stop.mean() * workload.response_tokens).log() / slope
        table[EOS, 0] = gain
    model.bfloat16().save_pretrained(folder)


def _write_tokenizer(folder: Path) -> None:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*(f"t{i}" for i in range(PAD)), "<pad>", "<eos>"]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="t0")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
    )
    wrapped.save_pretrained(folder)


if __name__ == "__main__":
    write(WORKLOADS[sys.argv[1]], Path(sys.argv[2]))
