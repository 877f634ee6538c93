"""Time `rollwise train` on a workload, and print one JSON line.

    python benchmarks/train.py math FOLDER [--section.key VALUE ...]

Settings are the defaults, apart from the workload's own. Time is the wall clock between the ends
of steps, after the warm-up. Memory and file handles are given for the first and last timed step.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import workloads

WARM_UP = 2
MEDIANS = ("rollout_s", "train_s", "sync_s", "response_tokens", "logprob_gap")


def main() -> None:
    """Time the workload that the command line names."""
    measure(*workloads.command_line(__doc__, WARM_UP).parse_known_args())


def measure(
    args: argparse.Namespace,
    passed_on: list[str],
    medians: tuple[str, ...] = MEDIANS,
    **more: object,
) -> None:
    """Run `rollwise train` on the workload, and report the steps after the warm-up."""
    workload, steps = workloads.prepare(args), WARM_UP + args.steps
    with tempfile.TemporaryDirectory() as output:
        # Stopped long before the end, where a run saves its model and stops generating ahead.
        chosen = settings(workload, args.folder) | {"output": output, "steps": 2 * steps}
        ends, usage = watch(
            [f"--{key}={value}" for key, value in chosen.items()] + passed_on, steps
        )
        lines = Path(output, "metrics.jsonl").read_text().splitlines()

    timed = [json.loads(line) for line in lines[WARM_UP:steps]]
    known = {name: [step[name] for step in timed if step.get(name) is not None] for name in medians}
    more |= {name: round(statistics.median(found), 6) for name, found in known.items() if found}
    more |= {name: [usage[WARM_UP][name], last] for name, last in usage[-1].items()}
    tokens, seconds = sum(step["trained_tokens"] for step in timed), ends[-1] - ends[WARM_UP - 1]
    workloads.report(tokens, seconds, len(timed), first_step_end_s=round(ends[0], 1), **more)


def settings(workload: workloads.Workload, folder: Path) -> dict[str, object]:
    """Return the dotted settings that train on the workload in `folder`."""
    chosen = {
        "model": folder / "model",
        "reward": f"{workloads.__file__}:{workload.reward}",
        "data.train": folder / "prompts.jsonl",
        "data.max_prompt_tokens": 2 * workload.prompt_tokens,
        "rollout.prompts": workload.prompts,
        "rollout.samples": workload.samples,
        "rollout.max_tokens": workload.max_tokens,
        "rollout.top_p": workload.top_p,
        "optim.lr": workloads.LEARNING_RATE,
    }
    chosen |= {"lora.rank": workload.lora_rank} if workload.lora_rank else {}
    return chosen | ({"algorithm.advantage": "batch"} if workload.samples == 1 else {})


def watch(flags: list[str], steps: int) -> tuple[list[float], list[dict[str, int]]]:
    """Run `steps` steps. Return when each ended, in seconds from the launch, and its usage."""
    began, ends, usage = time.perf_counter(), [], []
    command = [sys.executable, "-m", "rollwise", "train", *flags]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            print(line, end="", file=sys.stderr)
            if line.startswith("step ") and len(ends) < steps:
                ends.append(time.perf_counter() - began)
                usage.append(held_by(run))
                print(f"{ends[-1]:.2f} s, {usage[-1]}", file=sys.stderr)
                if len(ends) == steps:
                    run.kill()  # any other signal would have it save a checkpoint
    if len(ends) < steps:
        sys.exit(f"the run ended after {len(ends)} steps")
    return ends, usage


def held_by(run: psutil.Process) -> dict[str, int]:
    """Return the host memory, file handles and device memory that are in use."""
    held = {"host_mib": run.memory_info().rss >> 20, "handles": run.num_fds()}
    if shutil.which("nvidia-smi"):  # all that is used on the first GPU
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        held["device_mib"] = int(subprocess.check_output(query))
    return held


if __name__ == "__main__":
    main()
