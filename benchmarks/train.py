"""Time `rollwise train` on a workload, and print one JSON line.

    python benchmarks/train.py math FOLDER [--steps 8] [--section.key VALUE ...]

FOLDER holds the workload, which is written on first use. Settings are the defaults, apart from
the workload's sizes. Time is the wall clock between the ends of steps, after the warm-up.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import WORKLOADS

WARM_UP = 2
HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=8, help=f"including {WARM_UP} of warm-up")
    args, passed_on = parser.parse_known_args()
    workload = WORKLOADS[args.workload]
    if not (args.folder / "prompts.jsonl").exists():
        write = [sys.executable, HERE / "workloads.py", args.workload, args.folder]
        subprocess.run(write, check=True)

    with tempfile.TemporaryDirectory() as output:
        settings = {
            "model": args.folder / "model",
            "output": output,
            "steps": args.steps + 1,  # stopped before the last, which would save the model
            "reward": f"{HERE / 'workloads.py'}:coin",
            "data.train": args.folder / "prompts.jsonl",
            "data.max_prompt_tokens": 2 * workload.prompt_tokens,
            "rollout.prompts": workload.prompts,
            "rollout.samples": workload.samples,
            "rollout.max_tokens": workload.max_tokens,
            "optim.lr": 1e-9,
        }
        flags = [f"--{key}={value}" for key, value in settings.items()]
        ends = step_ends([*flags, *passed_on], args.steps)
        lines = Path(output, "metrics.jsonl").read_text().splitlines()

    timed = [json.loads(line) for line in lines[WARM_UP : args.steps]]
    seconds = ends[-1] - ends[WARM_UP - 1]
    result = {
        "workload": args.workload,
        "response_tokens_per_s": round(sum(step["trained_tokens"] for step in timed) / seconds),
        "seconds_per_step": round(seconds / len(timed), 3),
        "first_step_end_s": round(ends[0], 1),
    }
    for name in ("rollout_s", "train_s", "sync_s", "response_tokens", "logprob_gap"):
        result[name] = round(statistics.median(step[name] for step in timed), 4)
    print(json.dumps(result))


def step_ends(flags: list[str], steps: int) -> list[float]:
    """Seconds from the launch to the end of each of the first `steps` steps."""
    began, ends = time.perf_counter(), []
    command = [sys.executable, "-m", "rollwise", "train", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            print(line, end="", file=sys.stderr)
            if line.startswith("step ") and len(ends) < steps:
                ends.append(time.perf_counter() - began)
                if len(ends) == steps:
                    run.kill()  # any other signal would have it save a checkpoint
    if len(ends) < steps:
        sys.exit(f"the run ended after {len(ends)} steps")
    return ends


if __name__ == "__main__":
    main()
