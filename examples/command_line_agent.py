"""Train an agent that is a program of its own, and reads OpenAI's environment variables.

Any such command can take the place of COMMAND. This one takes some minutes on a CPU.

python examples/command_line_agent.py
"""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import rollwise

COMMAND = [sys.executable, str(Path(__file__).with_name("solver.py"))]


def solve(base_url: str, api_key: str, prompt: str, answer: str) -> float:
    """Run the program on the question, and check what it prints."""
    variables = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
    done = subprocess.run([*COMMAND, prompt], env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return float(re.findall(r"\d+", done.stdout) == [answer])


def new_row() -> dict:
    a, b = random.randrange(1, 6), random.randrange(1, 6)
    return {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}


if __name__ == "__main__":
    random.seed(0)
    config = rollwise.Config(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        output="runs/command-line-agent",
        steps=6,
        data={"train": [new_row() for _ in range(100)]},
        episode={"agent": solve},
        rollout={"prompts": 2, "samples": 8, "max_tokens": 32},
        optim={"lr": 3e-5, "betas": (0.8, 0.99), "schedule": "linear"},
        trainer={"compile": False},
    )
    rollwise.train(config)
