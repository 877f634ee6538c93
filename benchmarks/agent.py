"""Time `rollwise train` on episodes with slow tools, and print one JSON line with their floor.

    python benchmarks/agent.py agent FOLDER [--section.key VALUE ...]
    python benchmarks/agent.py agent FOLDER --floor     # computes it, and runs nothing

The floor of a step on an H200 is `max(slowest episode, device's work) + training`, as a mean over
seeded draws of the turns' lengths and the tools' delays:

- An episode takes its delays, the arithmetic of its prefills, and for each sampled token one read
  of the weights and of its own keys and values.
- The device does the arithmetic of all prefills. It reads the keys and values for each sampled
  token, and the weights once for each token of the episode that samples the most.
- Training takes as long as its arithmetic. For the device, a group's prompt counts once throughout.
"""

import asyncio
import math
import random
from dataclasses import dataclass

import numpy as np

import floor
import train
import workloads

DELAY_SIGMA = 1.0  # of the delays' logarithm
FLOOR_DRAWS = 200
MEDIANS = (*train.MEDIANS, "turns", "prefill_tokens", "episode_tokens")


class SlowTools:
    """An environment that answers with random words, after a lognormal delay."""

    turns = 24
    observation_tokens = 240
    mean_delay = 0.2  # seconds

    async def reset(self, seed: int) -> None:
        """Begin an episode."""
        self._seed, self._turn = seed, 0

    async def step(self, action: str) -> tuple[str, float, bool]:
        """Return the observation, no reward, and whether that was the last turn."""
        self._turn += 1
        if self._turn == self.turns:
            return "", 0.0, True
        # A group's episodes have the same seed, so their actions tell them apart.
        generator = random.Random(f"{self._seed} {self._turn} {action}")
        words = (f"t{generator.randrange(workloads.PAD)}" for _ in range(self.observation_tokens))
        observation = " ".join(words)
        await asyncio.sleep(self.delay(generator))
        return observation, 0.0, False

    @classmethod
    def delay(cls, generator: random.Random) -> float:
        """Draw the seconds that one tool call takes."""
        return generator.lognormvariate(math.log(cls.mean_delay) - DELAY_SIGMA**2 / 2, DELAY_SIGMA)


class QuickTools(SlowTools):
    """The same in small, for a CPU."""

    turns, observation_tokens, mean_delay = 6, 20, 0.01


@dataclass(frozen=True)
class Episodes(workloads.Workload):
    """A workload of episodes. `response_tokens` is a turn's, and `max_tokens` an episode's."""

    environment: type[SlowTools] = SlowTools


WORKLOADS = {
    "agent": Episodes(workloads.QWEN3_06B, 128, 60, 8192, prompts=8),
    "agent-smoke": Episodes(
        workloads.WORKLOADS["smoke"].model, 16, 6, 256, prompts=2, samples=4, environment=QuickTools
    ),
}


def main() -> None:
    """Time the workload that the command line names, or print only its floor."""
    workloads.WORKLOADS = WORKLOADS
    parser = workloads.command_line(__doc__, train.WARM_UP)
    parser.add_argument("--floor", action="store_true", help="print the floor, and run nothing")
    args, passed_on = parser.parse_known_args()
    workload = workloads.chosen(args)
    tokens, slowest, device, training = step_floor(workload)
    seconds = max(slowest, device) + training
    if args.floor:
        parts = {"slowest_episode_s": slowest, "device_s": device, "train_s": training}
        workloads.report(tokens, seconds, 1, **{name: round(s, 2) for name, s in parts.items()})
        return
    environment = workload.environment
    flags = [
        f"--episode.environment={__file__}:{environment.__name__}",
        f"--episode.max_turns={environment.turns}",
    ]
    train.measure(args, flags + passed_on, MEDIANS, floor_s=round(seconds, 2))


def step_floor(workload: Episodes) -> list[float]:
    """Return a step's mean sampled tokens, and seconds of slowest episode, device and training."""
    generator = random.Random(0)
    return np.mean([_draw_floor(workload, generator) for _ in range(FLOOR_DRAWS)], 0).tolist()


def _draw_floor(workload: Episodes, generator: random.Random) -> tuple[float, ...]:
    shape, tools, prompt = workload.model, workload.environment, workload.prompt_tokens
    sizes, head = floor.sizes_of(shape), shape.hidden_size * shape.vocab_size
    read_weights = 2 * (sizes.mixing + head) / floor.BYTES_PER_S
    read_token = 2 * 2 * sizes.keys[0] / floor.BYTES_PER_S  # its keys and values

    def forward(start: np.ndarray | int, count: np.ndarray | int) -> np.ndarray:
        """Return the seconds of arithmetic for `count` tokens that follow `start` others."""
        pairs = count * (start + count / 2)
        return (2 * sizes.mixing * count + 4 * sizes.queries[0] * pairs) / floor.FLOP_PER_S

    episodes = workload.prompts * workload.samples
    lengths = np.random.default_rng(generator.getrandbits(32))
    sampled = lengths.geometric(1 / workload.response_tokens, (episodes, tools.turns))
    delays = [sum(tools.delay(generator) for _ in range(tools.turns - 1)) for _ in range(episodes)]
    # The length of each turn's context before it, and after it.
    ends = prompt + sampled.cumsum(1) + tools.observation_tokens * np.arange(tools.turns)
    starts, tokens = ends - sampled, sampled.sum(1)

    reading = (sampled * (starts + ends) / 2).sum(1) * read_token
    observing = forward(ends[:, :-1], tools.observation_tokens).sum(1)
    slowest = (forward(0, prompt) + observing + delays + tokens * read_weights + reading).max()
    prompts = workload.prompts * forward(0, prompt)
    read_once = tokens.sum() * prompt * read_token * (1 - 1 / workload.samples)
    device = prompts + observing.sum() + tokens.max() * read_weights + reading.sum() - read_once
    scoring = 2 * head * tokens.sum() / floor.FLOP_PER_S
    training = 3 * (prompts + forward(prompt, ends[:, -1] - prompt).sum() + scoring)
    return tokens.sum(), slowest, device, training


if __name__ == "__main__":
    main()
