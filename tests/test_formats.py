"""Run folders that released versions wrote. They must always resume, so never regenerate one."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rollwise
import tiny
from rollwise import config

FOLDERS = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_run_folder_resumes(folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    manifest = run / "checkpoints/step-2/manifest.json"
    content = json.loads(manifest.read_text())
    del content["run"]["rollout.top_k"]  # as if this setting were newer than the checkpoint
    manifest.write_text(json.dumps(content))
    written = folder / "model/model.safetensors"
    shutil.copytree(folder.with_name("base"), tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    tiny.write_prompts(tmp_path / "train.jsonl")

    with contextlib.chdir(tmp_path):
        settings = config.read_toml(run / "config.toml") | {"trainer.ranks": 1}
        result = rollwise.train(config.from_dotted(settings))
        exported = load_file(result.model / "model.safetensors")
        torch.testing.assert_close(exported, load_file(written), rtol=1e-6, atol=1e-7)
        result = rollwise.train(config.from_dotted(settings | {"steps": 3}))
    assert [line["step"] for line in result.metrics] == [1, 2, 3]
