"""Made-up episodes that fork, and their turns as plain sequences to compare them with."""

import random
from typing import NamedTuple

import numpy as np
import torch

import naive
import tiny
from rollwise.records import Group, Prompt, Sample


class Turn(NamedTuple):
    context: list[int]
    sample: Sample  # as an engine returned it


class Episode:
    """Records an episode's turns twice: in its tree, and one by one."""

    def __init__(self, prompt, seed, version=0, vocabulary=tiny.VOCABULARY):
        self.prompt, self.version, self.vocabulary = prompt.token_ids, version, vocabulary
        self.rng = random.Random(seed)
        self.sample, self.turns = Sample(seed, advantage=self.rng.gauss(0, 1)), []

    def text(self, length):
        return self.rng.choices(range(self.vocabulary), k=length)

    def ask(self, context, length):
        turn, tokens = Sample(0), self.text(length)
        turn.extend(tokens, [self.rng.uniform(-6, -4) for _ in tokens], self.version)
        self.add(context, turn)
        return tokens

    def add(self, context, turn):
        self.sample.add_turn(self.prompt, context, turn)
        self.turns.append(Turn(list(context), turn))


def system_prompt(length, role=0):
    """The same for all episodes, and not the row's prompt."""
    return tiny.prompt(length, seed=50 + role).token_ids


def dropping_reasoning(episode, turns, reasoning, answer, observation):
    history = list(episode.prompt)
    for _ in range(turns):
        reply = episode.ask(history, reasoning + answer)
        history += reply[reasoning:] + episode.text(observation)


def summarising(episode, turns, reply, observation, system, every):
    start = system_prompt(system) + episode.prompt
    history = list(start)
    for turn in range(1, turns + 1):
        history += episode.ask(history, reply) + episode.text(observation)
        if turn % every == 0:
            history = start + episode.ask(history, reply)


def delegating(episode, turns, reply, observation, system):
    history = system_prompt(system) + episode.prompt
    for _ in range(turns):
        task = episode.ask(history, reply)
        inner = system_prompt(system, role=1) + task
        for _ in range(2):
            result = episode.ask(inner, reply)
            inner += result + episode.text(observation)
        history += task + result


def asking_twice(episode):
    context = list(episode.prompt)
    for _ in range(2):
        first = episode.ask(context, 3)
        episode.ask(context, 4)
        context += first + episode.text(2)


def reading_first(episode):
    episode.ask(episode.prompt + episode.text(3), 4)


KEEPING_THE_PROMPT = [lambda e: dropping_reasoning(e, 4, 5, 2, 3), asking_twice]
EVERY_KIND = [
    *KEEPING_THE_PROMPT,
    lambda e: summarising(e, 4, 3, 2, system=6, every=2),
    lambda e: delegating(e, 2, 3, 2, system=6),
    lambda e: delegating(e, 1, 4, 2, system=6),
    reading_first,
]


def group(agents=EVERY_KIND, prompt_length=7, version=0):
    """Return a group with an episode of each agent, and the episodes."""
    prompt = tiny.prompt(prompt_length)
    episodes = [Episode(prompt, seed + 100 * version, version) for seed in range(len(agents))]
    for agent, episode in zip(agents, episodes, strict=True):
        agent(episode)
    return Group(prompt, [episode.sample for episode in episodes]), episodes


def one_by_one(episodes):
    """Return a group for each turn, whose prompt is the turn's context."""
    groups = []
    for episode in episodes:
        for context, turn in episode.turns:
            turn.advantage = episode.sample.advantage
            groups.append(Group(Prompt("", context), [turn]))
    return groups


def logprobs(model, episode):
    """The log-probabilities of the episode's sampled tokens, from a pass for each turn."""
    parts = [
        naive.chosen(naive.response_logits(model, context, turn.token_ids), turn.token_ids)
        for context, turn in episode.turns
    ]
    return torch.cat(parts)


def distinct_tokens(episodes):
    """The number of different prefixes of all the turns' sequences, by a plain trie."""
    nodes = {}
    for episode in episodes:
        for context, turn in episode.turns:
            node = -1
            for token in context + turn.token_ids:
                node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def routes_of(tokens):
    """Made-up experts that depend only on a token's context."""
    return (np.cumsum(tokens[:-1]) % 200).astype(np.uint8).reshape(-1, 1, 1)
