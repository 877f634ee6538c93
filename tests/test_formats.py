"""Run folders that released versions wrote. They must always resume, so never regenerate one."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import rollwise
import tiny
from rollwise import config

FOLDERS = sorted((Path(__file__).parent / "fixtures").glob("format-*"))
SIZE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_run_folder_resumes(folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    manifest = run / "checkpoints/step-2/manifest.json"
    content = json.loads(manifest.read_text())
    del content["run"]["rollout.top_k"]  # as if this setting were newer than the checkpoint
    manifest.write_text(json.dumps(content))
    saved = load_file(next(manifest.parent.glob("*.safetensors")))
    tiny.save(tmp_path / "base", **SIZE)
    tiny.write_prompts(tmp_path / "train.jsonl")

    with contextlib.chdir(tmp_path):
        settings = config.read_toml(run / "config.toml")
        result = rollwise.train(config.from_dotted(settings))
        exported = transformers.AutoModelForCausalLM.from_pretrained(result.model)
        assert all(
            torch.equal(p, saved[f"model.{name}"]) for name, p in exported.named_parameters()
        )
        result = rollwise.train(config.from_dotted(settings | {"steps": 3}))
    assert [line["step"] for line in result.metrics] == [1, 2, 3]
