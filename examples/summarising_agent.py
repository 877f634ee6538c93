"""A 135M model learns to keep what matters when its agent summarises the history.

The agent is plain code on OpenAI's client (pip install openai). It takes some minutes on a CPU.

python examples/summarising_agent.py
"""

import random

import openai

import rollwise

SMALL_TALK = ["It is raining again.", "The train was late.", "I had soup for lunch."]


def solve(base_url: str, api_key: str, prompt: str, code: str) -> float:
    """Chat, replace the history with a summary, and then ask about what was said."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    history = [{"role": "system", "content": "Be brief."}]

    def say(text: str, max_tokens: int) -> str:
        history.append({"role": "user", "content": text})
        response = client.chat.completions.create(
            model="any", messages=history, max_tokens=max_tokens
        )
        history.append({"role": "assistant", "content": response.choices[0].message.content})
        return history[-1]["content"]

    say(prompt, max_tokens=4)
    summary = say("Summarise what I told you.", max_tokens=14)
    history[:] = [{"role": "system", "content": f"Notes: {summary}"}]
    return float(code in say("What is the door code?", max_tokens=10))


def new_row() -> dict:
    code = str(random.randrange(10, 100))
    return {"prompt": f"The door code is {code}. {random.choice(SMALL_TALK)}", "code": code}


if __name__ == "__main__":
    random.seed(0)
    config = rollwise.Config(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        output="runs/summarising-agent",
        steps=8,
        data={"train": [new_row() for _ in range(100)], "eval": [new_row() for _ in range(30)]},
        episode={"agent": solve},
        rollout={"prompts": 2, "samples": 8, "max_tokens": 32},
        eval={"temperature": 1.0},
        optim={"lr": 3e-5, "betas": (0.8, 0.99), "schedule": "linear"},
        trainer={"compile": False},
    )
    rollwise.train(config)
