"""The HTML report in a real browser, and the trackers."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import servers
import tiny
from rollwise import cli
from rollwise.report import page as page_module

HOSTILE = "</script><script>document.title='owned'</script><img src=x onerror=alert(1)><!--"


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium")

    def visit(file, check):
        """Returns what went wrong in the page, and what else it asked for."""
        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=path) as it,
        ):
            page, events = it.new_page(), []
            for event in ("pageerror", "console", "dialog"):
                page.on(event, lambda what: events.append(what))
            page.on("request", lambda r: events.extend([r.url] * (r.url != file.as_uri())))
            page.goto(file.as_uri())
            check(page)
        return events

    return visit


def test_the_page_compares_runs_and_keeps_text_as_text(run_settings, tmp_path, browser):
    taught = {"teacher.model": tiny.save(tmp_path / "t", seed=7), "output": tmp_path / "<i>taught"}
    evaluated = {"data.eval": run_settings["data.train"], "data.system": HOSTILE, "optim.lr": 3e-3}
    first, second = (tiny.train(run_settings | more).output for more in (evaluated, taught))
    lines = list(map(json.loads, (first / "samples.jsonl").read_text().splitlines()))
    lines[0] |= {"response": HOSTILE, "prompt": [{"role": "user", "content": HOSTILE}]}
    tiny.write_rows(first / "samples.jsonl", lines)
    with (first / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rew')  # as in a run that is under way
    logged = json.loads((second / "samples.jsonl").read_text().splitlines()[0])
    assert cli.main(["report", str(first), str(second)]) == 0

    def check(page):
        assert page.locator(".sample .text").first.text_content() == HOSTILE
        assert (page.title(), page.locator("img, i").count()) == ("Rollwise report", 0)
        reward = page.locator("svg[aria-label=reward]")
        drawn = [line.get_attribute("points").split() for line in reward.locator("polyline").all()]
        assert list(map(len, drawn)) == [3, 3]
        reward.hover()
        expect(page.locator("svg[aria-label=reward] + figcaption")).to_contain_text("at 2")
        expect(page.locator("svg[aria-label='eval/reward']")).to_be_visible()
        expect(page.locator(".bar")).to_have_count(2)
        expect(page.get_by_role("row", name="optim.lr 0.003 0.01").first).to_be_visible()
        page.get_by_role("button", name="Next").click()
        expect(page.locator(".controls")).to_contain_text("step 2, group 2 of 3")
        page.get_by_role("button", name="Previous").click()
        page.get_by_label("Log", exact=True).select_option("<i>taught: training")
        tokens = page.locator(".sample").first.locator(".token")
        assert tokens.all_text_contents() == logged["tokens"]
        assert tokens.first.get_attribute("title") == f"divergence {logged['divergences'][0]}"

    assert browser(first / "report.html", check) == []
    assert min(logged["divergences"]) > 0
    assert [w for w in "".join(logged["tokens"]).split() if "<" not in w] == logged[
        "response"
    ].split()


def test_a_long_run_is_thinned_out(tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_SAMPLE_BYTES", 20_000)
    tiny.write_rows(tmp_path / "metrics.jsonl", [{"step": i, "reward": i} for i in range(1, 5001)])
    tiny.write_rows(
        tmp_path / "samples.jsonl", [{"step": i, "response": "a" * 99} for i in range(5000)]
    )
    text = page_module.write([tmp_path], None).read_text()
    (run,) = json.loads(text.split('id="runs">')[1].split("</script>")[0])
    assert run["curves"]["reward"][:: page_module.MAX_POINTS - 1] == [[5, 3], [5000, 4998]]
    assert 100 < len(run["groups"]) < 200


def test_a_report_needs_a_run_and_overwrites_no_log(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 1
    assert cli.main(["report", str(tmp_path), "--output", str(tmp_path / "metrics.jsonl")]) == 1
    shown = capsys.readouterr().err
    assert "is not a run folder" in shown
    assert "must be an .html file" in shown


def test_trackers_get_the_metrics_across_a_resume(run_settings, tmp_path):
    settings = run_settings | {"report.trackers": "tensorboard wandb"}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for steps in (2, 3):
        with servers.command(settings | {"steps": steps}, env=offline) as run:
            servers.read_until(run, "The trained model")
        assert run.returncode == 0
    output = tmp_path / "run"
    rewards = [json.loads(x)["reward"] for x in (output / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(output / "tensorboard")).Reload().Scalars("reward")
    assert [event.value for event in events] == pytest.approx(rewards)
    parts = sorted(output.glob("wandb/offline-run-*/*.wandb"))
    assert [part.stem for part in parts] == [f"run-{(output / 'wandb-id').read_text()}"] * 2
    assert repr(rewards[2]).encode() in parts[1].read_bytes()
