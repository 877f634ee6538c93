"""A command-line agent that knows nothing of Rollwise. command_line_agent.py trains it.

OPENAI_BASE_URL=... OPENAI_API_KEY=... python examples/solver.py "What is 7 + 8?"
"""

import json
import os
import sys
import urllib.request


def reply(messages: list[dict], max_tokens: int) -> dict:
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": "any", "messages": messages, "max_tokens": max_tokens}).encode(),
        {
            "Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}",
            "Content-Type": "application/json",
        },
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": sys.argv[1]}]
messages.append(reply(messages, max_tokens=16))
messages.append({"role": "user", "content": "Write only the result, as a number."})
print(reply(messages, max_tokens=4)["content"])
