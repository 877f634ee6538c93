import json
import subprocess
import sys
from pathlib import Path

import pytest

from rollwise import cli, demo


def test_the_task_holds_out_unseen_questions(tmp_path):
    paths = tmp_path / "train", tmp_path / "eval"
    demo.write_task(*paths)
    train, held_out = ({json.loads(x)["prompt"] for x in p.read_text().splitlines()} for p in paths)
    assert (len(train), len(held_out), train & held_out) == (1000, 100, set())
    assert [demo.reward(text, "87") for text in ("87", "It is 87.", "41, 87", "870")] == [
        1,
        1,
        0,
        0,
    ]


def test_the_demo_shows_answers_before_and_after(tmp_path, tiny_model, capsys):
    words = ["--output", str(tmp_path), "--model", str(tiny_model), "--steps", "1"]
    assert cli.main(["demo", *words, "--grading.workers", "0"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("wrong: ") + shown.count("right: ") == 2 * demo.SHOWN
    assert "Held-out accuracy" in shown


def test_the_benchmark_runs(tmp_path):
    script = Path(__file__).parents[1] / "benchmarks/train.py"
    shown = subprocess.check_output([sys.executable, script, "smoke", tmp_path, "--steps", "4"])
    result = json.loads(shown)
    assert 2 < result["response_tokens"] < 10
    assert result["response_tokens_per_s"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("max_lag", "more"), [(0, []), (2, ["--steps=30", "--optim.lr=2e-5"])])
def test_the_demo_learns(tmp_path, max_lag, more):
    assert cli.main(["demo", f"--output={tmp_path}", f"--rollout.max_lag={max_lag}", *more]) == 0
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert lines[0]["eval/reward"] < 0.45
    assert lines[-1]["eval/reward"] >= 0.85
    assert max(line["lag"] for line in lines[1:]) == max_lag
