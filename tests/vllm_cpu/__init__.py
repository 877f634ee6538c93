"""Environments in which vLLM's own PyPI wheel serves on a CPU. Each is built once and cached."""

import hashlib
import os
import re
import shutil
import subprocess
import venv
from pathlib import Path

import filelock

HERE = Path(__file__).parent
NEWEST, OLDEST = "0.36.0", "0.23.0"  # the oldest is the one that vllm-ascend pins
PINS = {NEWEST: [], OLDEST: ["transformers==5.5.4", "fastapi<0.124"]}
GPU_ONLY = re.compile(
    r"torch|pynvvideo|flashinfer|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor"
    r"|quack|tokenspeed|humming",
    re.IGNORECASE,
)
SERVE = """#!/bin/sh
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_CPU_SIM_MULTI_NUMA=0
export OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1
exec "$(dirname "$0")/bin/vllm" serve "$@" --enforce-eager --api-server-count 1 \\
    --kv-cache-memory-bytes 300000000 -cc '{"custom_ops":["none"]}'
"""


def serve_command(version=NEWEST):
    """A `vllm serve` with the settings that a small CPU needs. Rollwise is not installed in it."""
    recipe = b"".join(path.read_bytes() for path in sorted(HERE.rglob("*.py")))
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rollwise-tests")
    folder = cache / f"vllm-{version}-{hashlib.sha256(recipe).hexdigest()[:8]}"
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / "lock"):
        if not (folder / "serve").exists():
            _build(version, folder)
    return str(folder / "serve")


def _build(version, folder):
    venv.create(folder, clear=True, with_pip=True)

    def pip(*words):
        subprocess.run([folder / "bin/python", "-m", "pip", "-q", *words], check=True)

    pip("install", "--no-deps", "--no-compile", f"vllm=={version}")
    metadata = next(folder.glob("lib/*/site-packages/vllm-*.dist-info/METADATA")).read_text()
    needs = re.findall(r"^Requires-Dist: (.*)$", metadata, re.MULTILINE)
    needs = [need for need in needs if "extra ==" not in need and not GPU_ONLY.match(need)]
    plugin = shutil.copytree(HERE / "plugin", folder / "plugin")  # pip builds inside the source
    pip("install", "--no-warn-conflicts", "torch==2.13.0", plugin, *PINS[version], *needs)
    pip("uninstall", "-y", "triton")
    script = folder / "serve.partial"
    script.write_text(SERVE)
    script.chmod(0o755)
    script.rename(folder / "serve")
