"""The demo through vLLM, and the examples that distil its result."""

import contextlib
import json
import statistics
from pathlib import Path

import pytest

import servers
from rollwise import cli, config
from vllm_cpu import serve_command

EXAMPLES = Path(__file__).parents[1] / "examples"


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder in which the demo has been run."""
    folder = tmp_path_factory.mktemp("home")
    with contextlib.chdir(folder):
        assert cli.main(["demo", "--engine.kind", "vllm", "--engine.command", serve_command()]) == 0
    return folder


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.stem)
def test_an_example_is_a_valid_config(path):
    assert config.from_dotted(config.read_toml(path)).guides()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_demo_learns_through_vllm(home):
    baseline, *steps = metrics(home / "runs/demo")
    assert baseline["eval/reward"] < 0.45
    assert steps[-1]["eval/reward"] >= 0.85
    assert max(step["logprob_gap"] for step in steps) < 1e-4


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("how", ["exact", "http"])
def test_distillation_carries_the_skill_over(home, how):
    with contextlib.chdir(home), contextlib.ExitStack() as stack:
        words = ["train", str(EXAMPLES / f"distil_{how}.toml")]
        if how == "http":
            url = stack.enter_context(servers.running(home / "runs/demo/model", home))
            words += ["--teacher.url", url]
        assert cli.main(words) == 0
    baseline, *steps = metrics(home / f"runs/distil-{how}")
    divergences = [step["opd_reverse_kl"] for step in steps]
    assert statistics.mean(divergences[-3:]) < divergences[0] / 2
    assert steps[-1]["eval/reward"] > baseline["eval/reward"] + 0.3
