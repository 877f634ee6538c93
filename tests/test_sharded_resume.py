"""With several ranks, it is they who verify a checkpoint, each a share of its files."""

import pytest
import torch

import tiny
from rollwise.checkpoints import reading
from rollwise.learner import saving


def alter(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_each_file_is_verified_by_exactly_one_rank(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(saving, "FILE_BYTES", 16)
    folder = tmp_path / "step-1"
    tiny.write_checkpoint(folder, {f"model.{n}": torch.ones(4) for n in range(5)}, 1)
    paths = list(folder.glob("*.safetensors"))
    assert len(paths) == 5
    for path in paths:
        alter(path)
        checkpoint = reading.open_checkpoint(folder, ranks)  # which reads none of them
        found = [checkpoint.damage_in_share(rank, ranks) for rank in range(ranks)]
        assert [path.name in damage for damage in found if damage] == [True]
        alter(path)


@pytest.mark.slow
def test_ranks_that_find_damage_resume_from_the_checkpoint_before(run_settings):
    settings = run_settings | {"trainer.ranks": 2, "checkpoint.every": 1, "steps": 2}
    first = tiny.train(settings)
    checkpoints = first.model.parent / "checkpoints"
    alter(max((checkpoints / "step-2").glob("*.safetensors")))
    again = tiny.train(settings)
    assert (checkpoints / "step-2.damaged-1").is_dir()
    assert again.metrics[-1]["grad_norm"] == first.metrics[-1]["grad_norm"]
    assert reading.newest_checkpoint(checkpoints).step == 2
