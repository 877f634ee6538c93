"""The benchmark workloads, and the command line that every benchmark shares.

Most are a model with random weights. It ends its response at each token with a fixed probability,
so lengths are geometric, with the long tail of real rollouts, in any engine. At a learning rate
of 1e-9 the optimizer does all its work and the lengths stay as they are.
"""

import argparse
import dataclasses
import hashlib
import json
import multiprocessing
from dataclasses import dataclass
from pathlib import Path

PAD, EOS = 151934, 151935  # the last ids of every workload's tokenizer
LEARNING_RATE = 1e-9
DELTA_DIM = 128  # the width of a Gated DeltaNet head's keys and values


@dataclass(frozen=True)
class Shape:
    """The architecture of a model with random weights, in the names of transformers' configs."""

    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool = True
    vocab_size: int = EOS + 1
    # The rest are not passed to the config as they are.
    experts: int = 0
    active_experts: int = 0
    full_interval: int = (
        1  # each nth layer has full attention; the others are of the next two kinds
    )
    window: int = 0
    delta_heads: int = 0  # of Gated DeltaNet, for keys and for values
    full_head_dim: int = 0  # if it is not `head_dim`
    kv_shared_layers: int = 0  # the last ones, which have no keys and an MLP twice as wide
    per_layer_dim: int = 0  # the width of each layer's own embedding

    def is_full(self, layer: int) -> bool:
        """Return whether the layer with this index has full attention."""
        return (layer + 1) % self.full_interval == 0


@dataclass(frozen=True)
class Workload:
    """A model, and the sizes of the prompts and responses of one step."""

    model: Shape | str  # or the name of a pretrained one, which ends its responses as it likes
    prompt_tokens: int = 128  # the mean; lengths are uniform within a quarter of it
    response_tokens: int = 300  # the mean, if there were no cap
    max_tokens: int = 1024
    prompts: int = 32
    samples: int = 8
    top_p: float = 1.0
    lora_rank: int = 0
    reward: str = "coin"  # or "graded"


QWEN3_06B = Shape("qwen3", 1024, 3072, 28, 16, 8, 128)
QWEN35_08B = Shape(
    "qwen3_5_text", 1024, 3584, 24, 8, 2, 256, vocab_size=248320, full_interval=4, delta_heads=16
)
GEMMA4_E2B = Shape(
    *("gemma4_text", 1536, 6144, 35, 8, 1, 256),
    vocab_size=262144,
    full_interval=5,
    window=512,
    full_head_dim=512,
    kv_shared_layers=20,
    per_layer_dim=256,
)
GPT_OSS_8_LAYERS = Shape(  # of the 24 in gpt-oss-20b
    *("gpt_oss", 2880, 2880, 8, 64, 8, 64),
    tie_word_embeddings=False,
    vocab_size=201088,
    experts=32,
    active_experts=4,
    full_interval=2,
    window=128,
)
WORKLOADS = {
    "math": Workload(QWEN3_06B),
    "context": Workload(Shape("qwen3", 2048, 6144, 28, 16, 8, 128), 1536, 150, 512),  # Qwen3-1.7B
    "cpu": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=32, prompts=4),
    "long": Workload(QWEN3_06B, response_tokens=2400, max_tokens=8192),
    "8b": Workload(Shape("qwen3", 4096, 12288, 36, 32, 8, 128, False), lora_rank=16),  # Qwen3-8B
    "llama": Workload(Shape("llama", 2048, 8192, 16, 32, 8, 64)),  # the layers of Llama-3.2-1B
    # The sizes of Qwen2.5-0.5B. For its own model type, transformers would replace the tokenizer.
    "qwen2": Workload(Shape("llama", 896, 4864, 24, 14, 2, 64)),
    "moe": Workload(Shape("qwen3_moe", 1024, 512, 16, 16, 8, 128, experts=16, active_experts=4)),
    "hybrid": Workload(QWEN35_08B),
    "gemma4": Workload(GEMMA4_E2B),
    "gpt-oss": Workload(GPT_OSS_8_LAYERS, lora_rank=32),
    "smoke": Workload(Shape("qwen3", 64, 128, 2, 4, 2, 32), 16, 6, 12, prompts=2, samples=4),
}
VARIABLE = ("prompts", "samples", "max_tokens", "top_p", "lora_rank", "reward")


def coin(completions: list[str], **_: object) -> list[float]:
    """Return random rewards, so that almost every group has an advantage and none is skipped."""
    return [float(hashlib.sha1(text.encode()).digest()[0] % 2) for text in completions]


def graded(completions: list[str], **_: object) -> list[float]:
    """Return random rewards at the cost of the `math` reward, which compares two fractions."""
    from rollwise.rewards.math import math_reward

    return [
        math_reward(
            rf"{text} \boxed{{\frac{{{len(text)}}}{{{len(text) * (3 - right):.0f}}}}}", "0.5"
        )
        for text, right in zip(completions, coin(completions), strict=True)
    ]


def workload_line(description: str | None) -> argparse.ArgumentParser:
    """Return a parser for a workload's name and the flags that vary it."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("workload", choices=WORKLOADS)
    for name in VARIABLE:
        kind = type(getattr(Workload, name))
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help="varies the workload")
    return parser


def command_line(description: str | None, warm_up: int) -> argparse.ArgumentParser:
    """Return that parser with the workload's folder and the number of timed steps added."""
    parser = workload_line(description)
    parser.add_argument("folder", type=Path, help="holds the workload, written on first use")
    parser.add_argument("--steps", type=int, default=6, help=f"timed, after {warm_up} of warm-up")
    return parser


def chosen(args: argparse.Namespace) -> Workload:
    """Return the workload that the command line names, with its flags applied."""
    changes = {name: value for name in VARIABLE if (value := getattr(args, name)) is not None}
    return dataclasses.replace(WORKLOADS[args.workload], **changes)


def prepare(args: argparse.Namespace) -> Workload:
    """Return the chosen workload, after writing `model` and `prompts.jsonl` if they are missing."""
    if not (args.folder / "prompts.jsonl").exists():
        import random_models

        # In a process of its own, so that this one holds no device memory.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(random_models.write, (WORKLOADS[args.workload], args.folder))
    return chosen(args)


def read_prompts(folder: Path) -> list[dict[str, str]]:
    """Return the rows of a prepared workload."""
    return [json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()]


def report(tokens: float, seconds: float, steps: int, **more: object) -> None:
    """Print a benchmark's result as one line of JSON."""
    speed, each = round(tokens / seconds, 1), round(seconds / steps, 3)
    print(json.dumps({"response_tokens_per_s": speed, "seconds_per_step": each} | more))
