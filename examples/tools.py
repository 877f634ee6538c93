"""A 135M model learns to look up what it cannot know. It takes some minutes on a CPU.

python examples/tools.py
"""

import json
import random

import rollwise

THINGS = ["apples", "pears", "plums", "pens", "books", "cups", "hats", "keys", "lamps", "nails"]


def stock(item: str) -> int:
    """How many are in stock."""
    return random.Random(item).randrange(10, 100)


def reward(response: str, item: str, turns: list[dict]) -> float:
    """Half for looking up the right thing, and half for then saying what was found."""
    found = str(stock(item))
    looked = any(turn["role"] == "tool" and turn["content"] == found for turn in turns)
    return looked * (0.5 + 0.5 * (found in response))


def row(item: str) -> dict:
    # So small a model would never call a tool by chance, so the prompt shows two calls.
    prompt = []
    for shown in ("bolts", "jars"):
        call = json.dumps({"name": "stock", "arguments": {"item": shown}})
        prompt.append({"role": "user", "content": f"How many {shown}?"})
        prompt.append({"role": "assistant", "content": f"<tool_call>{call}</tool_call>"})
    return {"prompt": [*prompt, {"role": "user", "content": f"How many {item}?"}], "item": item}


config = rollwise.Config(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    output="runs/tools",
    steps=10,
    reward=reward,
    data={"train": list(map(row, THINGS))},
    episode={"tools": [stock], "max_turns": 2},
    rollout={"prompts": 2, "samples": 8, "max_tokens": 80, "stop": "</tool_call>"},
    optim={"lr": 3e-5, "betas": (0.8, 0.99), "schedule": "linear"},
    trainer={"compile": False},
)

if __name__ == "__main__":
    rollwise.train(config)
