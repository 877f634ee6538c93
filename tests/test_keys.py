"""Keys reach no file, no tracker and no model. All keys here are made up."""

import json
import sys
from urllib.parse import quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from rollwise import RollwiseError, config
from rollwise.config.redaction import PLACEHOLDER, redact
from rollwise.report import page
from rollwise.utils.text import printable
from test_host import asynchronous, opened

KEY = "q7Zx0madeUp4tests9Lm2Vb"


def with_args(args):
    return {"reward": {"function": "judge.py:judge", "args": args}}


def with_vllm(**engine):
    return {"engine": {"kind": "vllm", **engine}}


@pytest.mark.parametrize(
    "settings",
    [
        with_args({"key": KEY}),
        with_args({"token": KEY}),
        with_args({"token": f"{KEY}=="}),
        with_args({"judgeKey": KEY}),
        with_args({"keys": [KEY, KEY]}),
        with_args({"client": {"api_key": KEY}}),
        with_args({"auth": ["me", KEY]}),
        with_args({"headers": {"Authorization": f"Bearer {KEY}"}}),
        with_args({"headers": [["X-Api-Key", KEY]]}),
        with_args({"header": f"Authorization: Bearer {KEY}"}),
        with_args({"url": f"https://me:{KEY}@judge.invalid/v1"}),
        with_args({"url": f"https://me:a@{KEY}@judge.invalid/v1"}),
        with_args({"url": f"https://{KEY}@judge.invalid/v1"}),
        with_args({"url": f"https://judge.invalid/v1?version=2&key={KEY}"}),
        with_args({"url": f"https://judge.invalid/v1?code={KEY}"}),
        with_args({"database": f"host=db password={KEY}"}),
        with_args({"judge": f"sk-proj-{KEY}"}),
        {"data.eval": "e", "eval.reward": {"function": "f.py:f", "args": {"key": KEY}}},
        {"data.template_args": {"search": {"token": KEY}}},
        {"data.train": f"hf:https://me:{KEY}@data.invalid/set"},
        with_vllm(command=f"env STORE_KEY={KEY} vllm serve"),
        with_vllm(command=f"sh -c 'cd /srv; HF_TOKEN={KEY} vllm serve'"),
        with_vllm(args=f"--token {KEY}"),
        with_vllm(args=["--model-loader-extra-config", json.dumps({"secret": KEY})]),
    ],
)
def test_a_key_is_left_out_of_the_written_settings(settings):
    run = tiny.config(settings)
    assert KEY in repr(run)
    assert KEY not in json.dumps(run.resolved())
    with pytest.raises(RollwiseError, match="stands for a key"):
        config.Config(**run.resolved())


def test_a_key_from_the_environment_is_left_out_under_any_name(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    assert redact({"args": {"login": KEY}}) == {"args": {"login": PLACEHOLDER}}


def test_harmless_settings_are_written_as_they_are(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    args = {
        "key": "answer",
        "token": "</s>",
        "max_tokens": 100,
        "sort_key": "reward_model.ground_truth",
        "keys": ["gsm8k_answer", "finalAnswer", "final-answer", "answer_2"],
        "stop_tokens": ["<|im_end|>", "[/INST_END]", "########", "Final answer:"],
        "answer_key": "data/keys-2024-01.json",
        "api_key_env": "JUDGE_API_KEY",
        "url": "https://judge.invalid/v1?api-version=2024-02-01",
        "folder": "/srv/postgres/sk-learn-experiment-number-one",
        "rubric": "The password: swordfish. Basic arithmetic is key here; write <redacted>.",
    }
    run = tiny.config(with_args(args))
    assert run.resolved()["reward"][0]["args"] == args
    assert config.Config(**run.resolved()) == run


NAMES = st.sampled_from(["key", "auth", "url", "args"])
PIECES = ["http://", "a", ":", "@", "?", "key", "=", " ", "Bearer ", "password", KEY, "sk-"]
SETTINGS = st.recursive(
    st.lists(st.sampled_from(PIECES)).map("".join) | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner),
)


@given(st.dictionaries(NAMES, SETTINGS))
def test_stored_and_new_settings_are_redacted_alike(settings):
    redacted = redact(settings)
    assert redact(redacted) == redacted
    assert redact(config.flatten(settings)) == config.flatten(redacted)


def test_a_message_that_quotes_a_rewards_key_hides_it():
    tiny.config(with_args({"headers": {"Authorization": "Bearer made-up-0123"}}))
    assert printable("401 for made-up-0123") == f"401 for {PLACEHOLDER}"


def test_the_report_hides_a_key_that_an_older_run_wrote(tmp_path):
    tiny.write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "reward": 0}])
    (tmp_path / "config.toml").write_text(f'reward = [{{ args = {{ key = "{KEY}" }} }}]')
    assert KEY not in page.write([tmp_path], None).read_text()


def test_a_run_keeps_keys_from_wandb_and_leaves_the_callers_run_open(
    run_settings, tmp_path, monkeypatch
):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    def judge(response, key):
        return tiny.low_words(response) if key == KEY else None

    settings = {"reward": {"function": judge, "args": {"key": KEY}}, "report.trackers": "wandb"}
    try:
        mine = wandb.init(project="mine", settings=wandb.Settings(console="off"))
        monkeypatch.setattr(sys, "argv", ["rollwise", "--reward.args.key", KEY, "--seed=0"])
        result = tiny.train(run_settings | settings | {"steps": 1})
        mine.log({"later": 1})
        assert wandb.run is mine
        assert dict(mine.config) == {}
    finally:
        wandb.teardown()
    assert result.metrics[0]["unscored"] == 0
    page.write([result.output], None)
    (tracked,) = result.output.glob("wandb/offline-run-*/*.wandb")
    assert PLACEHOLDER.encode() in tracked.read_bytes()
    written = [path for path in result.output.rglob("*") if path.is_file()]
    assert [path for path in written if KEY.encode() in path.read_bytes()] == []


@pytest.fixture
def quoted(monkeypatch):
    """Text with the environment's keys in it, as a library's error would spell them."""
    key = 'made+up/"key"=='
    monkeypatch.setenv("SEARCH_API_KEY", key + "\n")
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:made-up-password@db.invalid/x")
    return f"401 {key} ?key={quote_plus(key)} made-up-password"


HIDDEN = "401 <SEARCH_API_KEY> ?key=<SEARCH_API_KEY> <DATABASE_URL>"


@pytest.mark.parametrize("how", ["raised", "text", "json"])
@asynchronous
async def test_a_tool_cannot_show_the_model_a_key(quoted, how):
    def search() -> object:
        if how == "raised":
            raise ConnectionError(quoted)
        return quoted if how == "text" else {"error": quoted}

    async with opened(tools=[search]) as (episode,):
        await episode.reset()
        assert HIDDEN in (await episode.call("search", {})).content


@asynchronous
async def test_an_environment_cannot_show_the_model_a_key(quoted):
    class Shell:
        def reset(self):
            return quoted

        def step(self, action):
            return quoted, 0.0, False

    async with opened(environment=Shell) as (episode,):
        assert await episode.reset() == HIDDEN
        assert (await episode.step("env")).messages == [{"role": "user", "content": HIDDEN}]
