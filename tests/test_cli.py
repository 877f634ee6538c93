import asyncio
import contextlib
import io
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
from rich.console import Console

import tiny
from rollwise import Config, RollwiseError, api, cli, config
from rollwise.device import accelerator, variables
from rollwise.distributed import sites
from rollwise.records import Group, Prompt, Sample
from rollwise.report.terminal import Terminal
from rollwise.utils.log import log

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


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("raise KeyboardInterrupt", 130), ("raise OSError", 1)]
)
def test_streams_that_nobody_reads_do_not_change_the_exit_code(ending, status):
    script = f"""
import sys
from rollwise import api, cli

def train(config):
    print("step 1")  # it stays in the buffer
    {ending}

api.train = train
sys.exit(cli.main(["train", "--model=m"]))
"""
    reader, writer = os.pipe()
    os.close(reader)  # as when Ctrl-C has ended `tee`
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    run = subprocess.run([sys.executable, "-c", script], stdout=writer, stderr=writer, env=buffered)
    os.close(writer)
    assert run.returncode == status


def test_a_runs_files_do_not_take_the_place_of_closed_streams(tmp_path):
    script = """
import os, sys
from rollwise import api, cli

def train(config):
    with open("log", "w"):
        sys.stdout.isatty(), sys.stderr.flush()
        os.write(1, b"a library's output"), os.write(2, b"a library's warning")

api.train = train
sys.exit(cli.main(["train", "--model=m"]))
"""
    words = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", sys.executable, "-c", script]
    assert subprocess.run(words, cwd=tmp_path).returncode == 0
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.parametrize(("given", "policy"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_idle_threads_sleep_unless_the_user_says_otherwise(monkeypatch, given, policy):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if given:
        monkeypatch.setenv("OMP_WAIT_POLICY", given)
    script = "import os, sys, rollwise; print(os.getenv('OMP_WAIT_POLICY'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{policy} False\n"
    assert variables.for_rank("cpu", "", True, False)["OMP_WAIT_POLICY"] == policy


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_a_script_that_imported_torch_first_parks_spare_threads():
    script = """
import os, time, psutil, torch, rollwise
from rollwise.device import accelerator

torch.set_num_threads(2)
before = psutil.Process().num_threads()
accelerator.for_run(rollwise.Config(model="m", trainer={"device": "cpu"}))
while psutil.Process().num_threads() - before < max(2, len(os.sched_getaffinity(0))):
    time.sleep(0.01)
"""
    unset = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    assert subprocess.run([sys.executable, "-c", script], env=unset, timeout=120).returncode == 0


def test_a_memory_cap_ends_with_its_run(monkeypatch, tmp_path):
    fractions = [0.9]
    cuda = types.SimpleNamespace(
        mem_get_info=lambda: (80, 80),
        synchronize=lambda: None,
        empty_cache=lambda: None,
        get_per_process_memory_fraction=lambda: fractions[-1],
        set_per_process_memory_fraction=fractions.append,
    )
    device = accelerator.Accelerator(types.SimpleNamespace(type="cuda", index=0), None)
    monkeypatch.setattr(accelerator.Accelerator, "_module", cuda)
    monkeypatch.setattr(accelerator, "for_run", lambda _: device.capped(20))
    monkeypatch.setattr(sites, "place", lambda *_: 1 / 0)

    async def fail_to_start():
        async with contextlib.AsyncExitStack() as stack:
            sites.local_site(tiny.config(), tmp_path, stack)

    with pytest.raises(ZeroDivisionError):
        asyncio.run(fail_to_start())
    assert fractions == [0.9, 0.25, 0.9]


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
        log.info("[blink]note\x1b[2J")
        for step in (1, 2):
            terminal.step({"step": step, "reward": step / 4, "step_s": 10.0}, group, 10)
    shown = screen.getvalue()
    assert all(part in shown for part in ("step 2/10", "0.500", "0:01:20", r"[blink]note\x1b[2J"))
    assert "\x1b]0" not in shown
    assert ("\x1b" in shown, r"[red]a\x1b]0;title" in shown, "▁█" in shown) == (interactive,) * 3
