"""Whole runs that train agents, written with the libraries that people use."""

import json
import random
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import scripted
import tiny
from rollwise import RollwiseError
from vllm_cpu import serve_command

EXAMPLES = Path(__file__).parents[1] / "examples"


def plain(base_url, api_key, prompt):
    """Goes on from a reply, streams, and then starts over from a summary."""
    chat = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions
    options = {"model": "gpt", "max_tokens": 6}
    messages = [{"role": "system", "content": "w80"}, {"role": "user", "content": prompt}]
    messages.append(chat.create(messages=messages, stop="w2", **options).choices[0].message)
    messages.append({"role": "user", "content": "w81"})
    chunks = chat.create(messages=messages, stream=True, **options)
    summary = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    reply = chat.create(messages=[{"role": "user", "content": f"w82 {summary}"}], **options)
    return tiny.low_words(f"{summary} {reply.choices[0].message.content}")


async def with_openai_agents(base_url, api_key, prompt):
    import agents

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = agents.OpenAIChatCompletionsModel("gpt", client)
        limits = agents.ModelSettings(max_tokens=8)
        agent = agents.Agent(
            "a", instructions="w80", tools=[add], model=model, model_settings=limits
        )
        untraced = agents.RunConfig(tracing_disabled=True)
        first = await agents.Runner.run(agent, prompt, run_config=untraced)
        more = [*first.to_input_list(), {"role": "user", "content": "w81"}]
        second = agents.Runner.run_streamed(agent, more, run_config=untraced)
        async for _ in second.stream_events():
            pass
    return tiny.low_words(f"{first.final_output} {second.final_output}")


def with_smolagents(base_url, api_key, prompt):
    import smolagents

    model = smolagents.OpenAIModel("gpt", api_base=base_url, api_key=api_key, max_tokens=8)
    agent = smolagents.CodeAgent([], model, max_steps=2, verbosity_level=-1)
    return tiny.low_words(agent.run(prompt))


@pytest.fixture
def settings(run_settings):
    del run_settings["reward"]
    sizes = {"steps": 2, "rollout.prompts": 2, "rollout.max_tokens": 40}
    return run_settings | sizes | {"episode.agent": plain, "episode.workers": 0}


def assert_trained_on_policy(metrics, turns):
    for line in metrics:
        assert line["logprob_gap"] < 1e-4
        assert (line["turns"], line["episode_failures"]) == (turns, 0)
        assert line["grad_norm"] > 0


@pytest.mark.parametrize(
    ("agent", "turns"), [(plain, 3), (with_openai_agents, 2), (with_smolagents, 3)]
)
def test_an_unchanged_agent_trains(settings, agent, turns, tmp_path):
    if agent is with_smolagents:  # its system prompt is long
        model = tiny.save(tmp_path / "long", max_position_embeddings=4096)
        settings |= {"model": str(model), "data.max_prompt_tokens": 3000, "rollout.prompts": 1}
    assert_trained_on_policy(tiny.train(settings | {"episode.agent": agent}).metrics, turns)


def test_openai_agents_run_their_tools_on_one_branch():
    call = '<tool_call>{"name":"add","arguments":{"a":2,"b":3}}</tool_call><|end|>'
    tokenizer = scripted.byte_tokenizer()

    async def agent(base_url, api_key):
        import agents

        @agents.function_tool
        def add(a: int, b: int) -> int:
            return a + b

        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
        model = agents.OpenAIChatCompletionsModel("gpt", client)
        untraced = agents.RunConfig(tracing_disabled=True)
        adder = agents.Agent("a", tools=[add], model=model)
        return float((await agents.Runner.run(adder, "Add.", run_config=untraced)).final_output)

    group, engine = scripted.play([call, "5<|end|>"], tokenizer, {"episode.agent": agent})
    assert group.samples[0].rewards == {"environment": 5}
    assert engine.contexts[1].startswith(f"{engine.contexts[0]}{call}\n<|start|>tool\n5<|end|>")


def test_smolagents_call_tools_if_none_is_forced():
    def agent(base_url, api_key):
        import smolagents

        model = smolagents.OpenAIModel("gpt", base_url, api_key, tool_choice="auto")
        return float(smolagents.ToolCallingAgent([], model, verbosity_level=-1).run("Add."))

    call = '<tool_call>{"name": "final_answer", "arguments": {"answer": "5"}}</tool_call><|end|>'
    settings = {"episode.agent": agent, "data.max_prompt_tokens": 9999}
    group, _ = scripted.play([call], scripted.byte_tokenizer(), settings)
    assert group.samples[0].rewards == {"environment": 5}


@pytest.mark.parametrize(
    ("example", "turns"), [("command_line_agent", 2), ("summarising_agent", 3)]
)
def test_an_examples_agent_runs_in_processes(settings, example, turns):
    del settings["episode.workers"]
    settings["rollout.samples"] = 2
    settings |= {"episode.agent": f"{EXAMPLES / example}.py:solve", "steps": 1}
    settings |= {"data.train": [{"prompt": "w10", "answer": "w11", "code": "w1"}]}
    (line,) = tiny.train(settings | {"rollout.prompts": 1}).metrics
    assert (line["turns"], line["unscored"], line["logprob_gap"] < 1e-4) == (turns, 0, True)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_small_model_learns_to_summarise(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "summarising_agent.py"], cwd=tmp_path, check=True)
    lines = (tmp_path / "runs/summarising-agent/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["eval/reward"] > json.loads(lines[0])["eval/reward"] + 0.4


@pytest.mark.slow
def test_a_remote_teacher_scores_an_agent_whose_episodes_may_fail(settings, url):
    draws = iter(range(99))

    def flaky(base_url, api_key, prompt):
        return plain(base_url, api_key, prompt) if next(draws) % 4 else {}["a bug"]

    settings |= {"episode.agent": flaky, "teacher.url": url, "steps": 1}
    settings["data.max_prompt_tokens"] = 100
    (line,) = tiny.train(settings).metrics
    assert (line["episode_failures"], line["opd_reverse_kl"] > 0) == (2, True)


def test_an_agent_trains_with_lag_a_teacher_and_evaluation(settings, tmp_path):
    settings |= {"rollout.max_lag": 1, "data.eval": str(tiny.write_prompts(tmp_path / "e", 2))}
    settings |= {"teacher.model": str(tiny.save(tmp_path / "teacher", seed=1)), "steps": 3}
    baseline, *steps = tiny.train(settings).metrics
    assert baseline["eval/turns"] == steps[-1]["eval/turns"] == 3
    assert all(line["opd_reverse_kl"] > 0 and line["forks"] >= 1 for line in steps)
    assert steps[0]["logprob_gap"] < 1e-4

    run = Path(settings["output"])
    first = json.loads((run / "samples.jsonl").read_text().splitlines()[0])
    roles = [turn["role"] + "!" * turn.get("new_branch", 0) for turn in first["turns"]]
    assert roles == ["system", "user", "assistant", "user", "assistant", "user!", "assistant"]
    assert not any(b"sk-rollwise" in path.read_bytes() for path in run.glob("*.*"))


def test_eighty_turns_are_prefilled_and_trained_once(settings):
    def talker(base_url, api_key, prompt):
        chat = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions
        messages = []
        for turn in range(80):
            messages.append({"role": "user", "content": f"w{10 + turn} " * 5})
            messages.append(
                chat.create(model="", messages=messages, max_tokens=1).choices[0].message
            )
        return tiny.low_words(" ".join(message.content for message in messages[1::2]))

    settings |= {"episode.agent": talker, "steps": 1, "rollout.max_tokens": 100}
    (line,) = tiny.train(settings | {"rollout.prompts": 1, "rollout.samples": 2}).metrics
    assert_trained_on_policy([line], turns=80)
    assert max(line["prefill_tokens"], line["computed_tokens"]) <= line["episode_tokens"]


def test_a_session_trains_an_agent_that_a_reward_scores(tiny_model):
    def agent(base_url, api_key, prompt):
        plain(base_url, api_key, prompt)

    settings = {"episode.agent": agent, "episode.workers": 0, "reward": tiny.low_words}
    with tiny.session(tiny_model, settings | {"rollout.max_tokens": 40}) as session:
        (group,) = session.sample([{"prompt": "w10"}])
        session.score([group])
        assert [s.reward for s in group.samples] == [tiny.low_words(s.text) for s in group.samples]
        assert session.forward_backward([group])["logprob_gap"] < 1e-4


def test_failed_episodes_are_left_out_of_training(settings, monkeypatch, tmp_path):
    rng, seen = random.Random(0), []

    def flaky(base_url, api_key, prompt):
        if (draw := rng.random()) < 0.3:
            raise OSError("before any request")
        reward = plain(base_url, api_key, prompt)
        return reward if draw < 0.7 else {}["after them"]

    tiny.before_each_update(monkeypatch, lambda groups, step: seen.extend(groups))
    settings |= {"episode.agent": flaky, "steps": 1, "rollout.samples": 8, "reward": tiny.low_words}
    (line,) = tiny.train(settings | {"reference.weight": 0.1}).metrics
    kept = [s for group in seen for s in group.samples if s.finish == "stop"]
    assert 0 < line["episode_failures"] == line["unscored"] == 16 - len(kept)
    assert (line["truncated"], line["reward_failures"]) == (0, 0)
    assert line["trained_tokens"] == sum(sample.own_tokens for sample in kept)


def fails(base_url, api_key):
    return {}["a bug"]


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (fails, "(?s)8 of 8 episodes failed.*Traceback.*in fails.*KeyError: 'a bug'"),
        (lambda base_url, api_key: 1, "returned without a reply from the model"),
    ],
)
def test_an_agent_that_always_fails_stops_the_run(settings, agent, message):
    with pytest.raises(RollwiseError, match=message):
        tiny.train(settings | {"episode.agent": agent})


def test_a_changed_agent_does_not_resume(settings, tmp_path):
    file = tmp_path / "agent.py"
    code = "from test_agents import plain\ndef solve(base_url, api_key):\n"
    settings |= {"episode.agent": f"{file}:solve", "steps": 1}
    file.write_text(f"{code}    return plain(base_url, api_key, 'w10')\n")
    tiny.train(settings)
    file.write_text(f"{code}    return plain(base_url, api_key, 'w11')\n")
    with pytest.raises(RollwiseError, match=r"the code of episode\.agent"):
        tiny.train(settings | {"steps": 2})


@pytest.mark.slow
@pytest.mark.parametrize("where", ["vllm", "two ranks", "plain path"])
def test_an_agent_trains_on_every_engine(settings, where):
    if where == "vllm":
        settings |= {"engine.kind": "vllm", "engine.command": serve_command()}
    settings |= {"trainer.ranks": 1 + (where == "two ranks")}
    settings |= {"trainer.fast_path": where != "plain path"}
    assert_trained_on_policy(tiny.train(settings).metrics, turns=3)
