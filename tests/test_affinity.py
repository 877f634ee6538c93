"""Episodes stay on one replica, and every engine says how many tokens it has prefilled."""

import asyncio
from types import SimpleNamespace

import pytest

import tiny
from rollwise.distributed.embedded import DataParallelEngine
from rollwise.engines.vllm.completions import CompletionRequest
from rollwise.records import Sample, SamplingParams


@pytest.mark.parametrize("keeps_replies", [True, False])
def test_an_episodes_turns_go_to_one_rank_and_a_common_opening_draws_no_crowd(keeps_replies):
    ranks, system = {}, tiny.prompt(300).token_ids

    async def one(rank, _method, prompt, samples, _sampling):
        (sample,) = samples
        ranks.setdefault(sample.seed, []).append(rank)
        await asyncio.sleep(0.001 * (sample.seed % 5))
        sample.extend([sample.seed, 7, 7], [0.0] * 3, 0)
        return samples

    engine = DataParallelEngine(SimpleNamespace(size=3, one=one))

    async def episode(number):
        history, opening = system + [number] * 9, [1, 2, 3]
        for _ in range(5):
            turn = Sample(number)
            await engine.generate(history + opening, [turn], SamplingParams(9))
            history += opening + turn.token_ids if keeps_replies else [7]
            history += tiny.prompt(20).token_ids

    async def run():
        await asyncio.gather(*map(episode, range(12)))

    asyncio.run(run())
    assert all(len(set(visited)) == 1 for visited in ranks.values())
    assert sorted(visited[0] for visited in ranks.values()) == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize(
    ("usage", "expected"),
    [({"prompt_tokens_details": {"cached_tokens": 16}}, 4), ({"prompt_tokens_details": None}, 20)],
)
def test_vllms_cached_tokens_are_not_counted_as_prefilled(usage, expected):
    choice = {"token_ids": [2], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "stop"}
    reply = {"choices": [choice | {"index": index} for index in range(2)], "usage": usage}
    request = CompletionRequest([5] * 20, SamplingParams(4), {2}, count=2)
    assert [each.prefill_tokens for each in request.parse(reply, 9)] == [expected, 0]


def test_a_groups_prompt_counts_once_on_the_plain_path():
    engine = tiny.engine(tiny.model(), {"trainer.fast_path": False})
    (group,) = tiny.generate(engine, [30], samples=3, max_tokens=2)
    assert [sample.counts["prefill_tokens"] for sample in group.samples] == [29, 0, 0]
