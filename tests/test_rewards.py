import asyncio
import concurrent.futures
import os
import time

import pytest

from rollwise import Config, RollwiseError
from rollwise.data.rows import Row
from rollwise.records import Group, Prompt, Sample
from rollwise.rewards.grader import Grader
from rollwise.rewards.math import math_reward

CHAT = [{"role": "user", "content": "q"}]


def grade(reward, responses, content="q", columns=None, **settings):
    columns = {"answer": "5"} if columns is None else columns
    group = Group(Prompt(content, [1], columns), [Sample(0, [7], text=text) for text in responses])
    rows = [Row("data.jsonl, line 3", content, columns)]

    async def run():
        config = Config(model="m", reward=reward, grading={"workers": 0} | settings)
        async with Grader(config.reward, config.grading, rows) as grader:
            await grader.score(group, (3, 10))

    asyncio.run(run())
    errors = [sample.failure for sample in group.samples if sample.failure]
    return [sample.reward for sample in group.samples], errors


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("It is 1,234.", "1234", 1),
        ("1234", "1,234", 1),
        ("-3", "3", 0),
        ("3", -3, 0),
        (r"\boxed{5}", 5, 1),
        (r"\boxed{4}, no wait, \boxed{5}", "5", 1),
        (r"\boxed{5} or \boxed{4}", "5", 0),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{\{1, 2\}}", r"\{2, 1\}", 1),
        (r"So $x = 2\sqrt{2}$", r"\sqrt{8}", 1),
        ("0.00001", 1e-5, 1),
        ("She has $3 + $4 = $7.\n#### 1,200", "3 + 4 = <<3+4=7>>7 and so on\n#### 1200", 1),
        ("7", "3 + 4 = 7\n#### 1200", 0),
        ("#### 1. Add them\nThe answer is 9.", "9", 1),
        ("#### 12. Add them\nThe answer is 9.", "9", 1),
        ("#### 9 apples", "9", 1),
        ("The answer is 9", r"Adding the two gives $\boxed{9}$.", 1),
        ("", "0", 0),
    ],
)
def test_math(response, answer, expected):
    assert math_reward(response, answer) == expected


def test_math_works_from_a_thread_and_a_worker():
    with concurrent.futures.ThreadPoolExecutor() as thread:
        assert thread.submit(math_reward, r"\boxed{5}", "5").result() == 1
    assert grade("math", [r"\boxed{5}", "6"], workers=1) == ([1, 0], [])


def test_a_reference_that_math_cannot_read_is_an_error_not_a_zero():
    scores, errors = grade("math", ["5"], columns={"answer": " "})
    assert scores == [None]
    assert "no mathematical answer" in errors[0]


def test_a_null_answer_is_refused_at_the_start():
    with pytest.raises(RollwiseError, match="line 3: the reward needs a value"):
        grade("math", [], columns={"answer": None})


def test_a_plain_function_gets_the_columns_it_names():
    def reward(response, level, prompt, bonus=0.5):
        return len(response) * level + len(prompt) + bonus

    assert grade(reward, ["ab"], columns={"level": 10, "other": 1}) == ([21.5], [])


@pytest.mark.parametrize(
    ("content", "completion"), [("q", "a"), (CHAT, [{"role": "assistant", "content": "a"}])]
)
def test_a_trl_function_gets_lists(content, completion):
    seen = {}

    async def reward(prompts, completions, **columns):
        seen.update(columns, prompts=prompts, completions=completions)
        return [1, None]

    assert grade(reward, ["a", "a"], content) == ([1.0, None], [])
    state = seen.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (3, 10)
    assert {name: value for name, value in seen.items() if not callable(value)} == {
        "prompts": [content] * 2,
        "completions": [completion] * 2,
        "completion_ids": [[7]] * 2,
        "answer": ["5"] * 2,
    }


def test_closures_and_files_run_in_workers(tmp_path):
    offset = 10
    assert grade(lambda response: len(response) + offset, ["ab"], workers=1) == ([12], [])
    (tmp_path / "beside.py").write_text("WORTH = 3")
    (tmp_path / "r.py").write_text(
        "from beside import WORTH\nprint('noise')\ndef f(response):\n    print(1)\n    return WORTH"
    )
    assert grade(f"{tmp_path}/r.py:f", ["a"], workers=1) == ([3], [])


@pytest.mark.parametrize(
    ("reward", "error"),
    [
        (lambda response: 1 / 0, "ZeroDivisionError"),
        (lambda response: "1", "not a number"),
        (lambda completions: [1, 2], "not a list of 1 numbers"),
    ],
)
def test_failures_leave_samples_unscored_and_are_counted(reward, error):
    scores, (message,) = grade(reward, ["a"])
    assert scores == [None]
    assert error in message
    assert "rollwise/rewards" not in message


def test_nan_is_no_score():
    assert grade(lambda response: float(response), ["nan", "inf", "1"]) == ([None, None, 1], [])


def test_endless_and_crashing_calls_end_and_the_next_one_scores():
    def reward(response):
        if response == "crash":
            os._exit(1)
        time.sleep(3600 * (response == "hang"))
        return 1

    scores, errors = grade(reward, ["hang", "hang", "crash", "fine"], workers=1, timeout=1)
    assert scores == [None, None, None, 1]
    assert ["grading.timeout" in error for error in errors] == [True, True, False]


@pytest.mark.parametrize(
    ("reward", "workers", "message"),
    [
        ("maths", 1, "did you mean 'math'"),
        ("nowhere.py:f", 0, "does not exist"),
        ("no_such_module:f", 0, "cannot import no_such_module"),
        ("json:nothing", 0, "no function named 'nothing'"),
        (lambda text: 1, 0, "parameter named `response`"),
        (lambda response, label: 1, 0, "line 3: the reward needs a value in the column 'label'"),
    ],
)
def test_a_bad_reward_is_refused_at_the_start(reward, workers, message):
    with pytest.raises(RollwiseError, match=message):
        grade(reward, [], workers=workers)
