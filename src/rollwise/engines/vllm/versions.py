"""Finding out which torch a vLLM has, and whether the learner's torch can send it weights."""

import functools
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rollwise.engines.vllm.launch import STANDALONE
from rollwise.engines.vllm.launcher import private_folder
from rollwise.engines.vllm.standalone.rollwise_worker import Software
from rollwise.errors import RollwiseError
from rollwise.utils.tasks import in_thread

PROBE_SECONDS = 120
NEW_IPC_HANDLES = (2, 13)  # the first torch whose CUDA IPC handles an older one refuses


async def software_of(command: Sequence[str]) -> Software | None:
    """Return the versions in the environment of `command`, without starting vLLM.

    Returns None if the command hides its Python from us, as a container does.
    """
    with private_folder() as folder:
        answer = Path(folder, "versions.json")
        path = [str(STANDALONE / "probe"), str(STANDALONE), os.environ.get("PYTHONPATH")]
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "ROLLWISE_VERSIONS_FILE": str(answer),
        }
        probe = functools.partial(
            subprocess.run,
            [*command, "--help"],  # harmless, if the command does get as far as reading it
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=PROBE_SECONDS,
        )
        try:
            await in_thread(probe)
            return json.loads(answer.read_text())
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return None


def check_can_sync(kind: str, ours: Software, theirs: Software, ipc: bool, broadcast: bool) -> None:
    """Raise, with the command that fixes it, if weights cannot travel by these routes.

    `kind` is the kind of device. `ours` is the learner's software, and `theirs` is vLLM's.
    """
    reason = None
    if kind == "cuda" and broadcast and ours["nccl"] != theirs["nccl"]:
        reason = "a broadcast needs the same NCCL on both sides"
    elif kind == "cuda" and ipc and _has_newer_handles(ours, theirs):
        reason = "an older torch cannot open the learner's CUDA IPC handles"
    elif kind == "npu" and (ipc or broadcast) and ours["torch_npu"] != theirs["torch_npu"]:
        reason = "both sides need the same torch-npu"
    if reason:
        raise RollwiseError(
            f"the learner has {describe(ours)}, and vLLM has {describe(theirs)}. Weights cannot be "
            f"synced, since {reason}. Give the learner vLLM's versions:\n"
            f"  {_install_command(theirs)}"
        )


def describe(software: Software) -> str:
    """Return the versions as a phrase, such as "torch 2.11.0 with NCCL 2.28.9"."""
    parts = {"torch": "torch", "nccl": "NCCL", "torch_npu": "torch-npu"}
    return " with ".join(f"{name} {software[key]}" for key, name in parts.items() if software[key])


def release(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version, such as (25, 3) for "25.3.RC1"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _has_newer_handles(ours: Software, theirs: Software) -> bool:
    learner, vllm = release(ours["torch"]), release(theirs["torch"])
    return learner >= NEW_IPC_HANDLES and learner > vllm


def _install_command(software: Software) -> str:
    words = [sys.executable, "-m", "pip", "install", f"torch=={software['torch']}"]
    if software["torch_npu"]:
        words.append(f"torch-npu=={software['torch_npu']}")
    if build := software["torch"].partition("+")[2]:  # each build for CUDA brings its own NCCL
        words += ["--extra-index-url", f"https://download.pytorch.org/whl/{build}"]
    return shlex.join(words)
