"""The weight sync to a real vLLM that serves a wrapper."""

import json
import subprocess
import sys

import pytest
import torch

import naive
import servers
import tiny
import wrapped
from rollwise.model.loading import ModelFiles
from rollwise.model.precision import load_rounded

PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64},
}


@pytest.fixture
def torchvision(tmp_path, monkeypatch):
    """vLLM's code for Qwen imports it. Its wheel's operators need CUDA, and none is called."""
    folder = tmp_path / "packages"
    install = ["install", "-q", "--no-deps", f"--target={folder}", "torchvision==0.28.0"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (folder / "torchvision" / "_meta_registrations.py").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.slow
@pytest.mark.usefixtures("torchvision")
def test_a_server_that_holds_its_towers_follows_by_both_transports(tmp_path):
    base = wrapped.save(tmp_path / "base", "qwen3_5_moe")
    (base / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    # Without a Gated DeltaNet layer, vLLM's prefix cache for this family does not start.
    flags = ["--no-enable-prefix-caching", "--skip-mm-profiling", "--limit-mm-per-prompt.video=0"]
    # Beside Qwen's config, transformers would take the tiny tokenizer for Qwen's own kind.
    tiny.tokenizer().save_pretrained(tmp_path / "tokenizer")
    flags.append(f"--tokenizer={tmp_path / 'tokenizer'}")
    with servers.running(base, tmp_path, flags=flags) as url:
        for seed, sync in enumerate(["auto", "folder"], 1):
            trained = wrapped.save(tmp_path / sync, "qwen3_5_moe", seed)
            settings = {"engine.url": url, "engine.sync": sync}
            with servers.paired(base, tmp_path, settings) as driver:
                text = ModelFiles.open(str(trained)).load_model(torch.device("cpu"))
                driver.become(text)
                assert naive.gaps(text, driver.generate(), **servers.SAMPLING).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_on_the_gpu_vllm_serves_a_saved_qwen3_5_and_follows_its_syncs(tmp_path):
    """It needs `vllm` on the path."""
    cuda, settings = torch.device("cuda"), {"trainer.device": "cuda", "trainer.compile": False}
    base, saved = wrapped.save(tmp_path / "base", "qwen3_5"), tmp_path / "saved"
    with tiny.session(base, {"optim.lr": 0.01}) as session:
        session.forward_backward(session.demonstrations([{"prompt": "w5"}], [["w6 w7 w8"]]))
        session.optim_step()
        session.export(saved)

    def assert_agrees(groups, folder, other):
        files = ModelFiles.open(str(folder))
        exact, rounded = files.load_model(cuda), load_rounded(files, cuda, torch.bfloat16)
        with torch.no_grad():
            expected, noisy = (
                torch.cat(naive.logprobs(model, groups, **servers.SAMPLING))
                for model in (exact, rounded)
            )
        wrong = ModelFiles.open(str(other)).load_model(cuda)
        gap, far = (naive.gaps(m, groups, **servers.SAMPLING).median() for m in (exact, wrong))
        noise = (noisy - expected).abs().median().cpu()
        print(f"gap {gap:.4f}, noise {noise:.4f}, to other weights {far:.4f}")
        assert gap < 2.5 * noise
        assert far > 10 * gap

    flags = ["--kv-cache-memory-bytes=2000000000", "--gdn-prefill-backend=triton"]
    settings |= {"engine.memory": 0.05, "engine.args": flags, "engine.timeout": 600}
    with servers.paired(saved, tmp_path / "logs", settings) as driver:
        assert_agrees(driver.generate(), saved, other=base)
        trained = wrapped.save(tmp_path / "trained", "qwen3_5", seed=1)
        driver.become(ModelFiles.open(str(trained)).load_model(torch.device("cpu")))
        assert_agrees(driver.generate(), trained, other=saved)
