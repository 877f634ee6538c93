import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from rollwise import Config, RollwiseError, api, cli, config
from rollwise.records import Group, Prompt, Sample
from rollwise.report.terminal import Terminal

BASE = ["--model", "m", "--reward", "math", "--data.train", "t.jsonl"]


@pytest.fixture
def parse(monkeypatch):
    def config_of(*words):
        configs = []
        monkeypatch.setattr(api, "train", configs.append)
        assert cli.main(["train", *map(str, words)]) == 0
        return configs[0]

    return config_of


def test_toml_flags_and_python_give_the_same_config(parse, tmp_path):
    text = 'model = "m"\r\nreward = "math"\r\nrollout = { samples = 2, prompts = 3 }\r\n'
    (tmp_path / "run.toml").write_text(text + '[data]\r\ntrain = "t.jsonl"', encoding="utf-8-sig")
    flags = ["--rollout.samples", "4", "--optim.lr=1e-5", "--data.system", "42"]
    parsed = parse(tmp_path / "run.toml", *flags, "--data.template_args.think", "false")
    assert parsed == Config(
        model=Path("m"),
        reward="math",
        data={"train": "t.jsonl", "system": "42", "template_args": {"think": False}},
        rollout=config.RolloutConfig(samples=4, prompts=3),
        optim={"lr": 1e-5},
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*BASE, "--rollout.sampels", "4"], "did you mean 'rollout.samples'"),
        ([*BASE, "--lr", "4"], "did you mean 'optim.lr'"),
        ([*BASE, "--rollout.top_p", "2"], "rollout.top_p: .* less than or equal to 1"),
        ([*BASE, "--optim.lr", "nan"], "optim.lr: .* finite"),
        ([*BASE, "--steps", "many"], "steps: .*'many'"),
        ([*BASE, "--eval.every", "5"], "eval.every needs data.eval"),
        (BASE[:4], "data.train is required"),
        (["missing.toml"], "cannot read the config missing.toml"),
        (BASE, "cannot read t.jsonl"),
    ],
)
def test_a_mistake_is_one_clear_line(capsys, words, message):
    assert cli.main(["train", *words]) == 1
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


def test_python_gets_the_same_errors():
    with pytest.raises(RollwiseError, match=r"did you mean 'optim\.lr'"):
        Config(model="m", reward="math", data={"train": "t"}, optim={"rl": 1})


def test_help_and_early_errors_do_not_import_torch():
    script = (
        f"import sys; from rollwise import cli; cli.main(['train', *{BASE}]);"
        "print('torch' in sys.modules); cli.main(['train', '--help'])"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert shown.startswith("False")
    assert "--rollout.max_tokens" in shown


def test_the_docs_list_every_setting():
    page = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.M)) == {
        key
        for key in config.SETTINGS
        if not key.startswith("reference.") or key == "reference.weight"
    }


@pytest.mark.parametrize("interactive", [True, False])
def test_the_terminal_shows_progress_and_keeps_text_as_text(interactive):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=interactive, force_interactive=interactive)
    group = Group(Prompt("the question", []), [Sample(0, text="[red]a\x1b]0;title\x07")])
    with Terminal(console) as terminal:
        terminal.notice("[blink]note\x1b[2J")
        for step in (1, 2):
            terminal.step({"step": step, "reward": step / 4, "step_s": 10.0}, group, 10)
    shown = screen.getvalue()
    assert all(part in shown for part in ("step 2/10", "0.500", "0:01:20", r"[blink]note\x1b[2J"))
    assert "\x1b]0" not in shown
    assert ("\x1b" in shown, r"[red]a\x1b]0;title" in shown, "▁█" in shown) == (interactive,) * 3
