"""Time `rollwise train` on a workload, and print one JSON line.

    python benchmarks/train.py math FOLDER [--section.key VALUE ...]

Settings are the defaults, apart from the workload's own. Time is the wall clock between the ends
of steps, after the warm-up.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads

WARM_UP = 2
MEDIANS = ("rollout_s", "train_s", "sync_s", "response_tokens", "logprob_gap")


def main() -> None:
    args, passed_on = workloads.command_line(__doc__, WARM_UP).parse_known_args()
    workload, steps = workloads.prepare(args), WARM_UP + args.steps
    with tempfile.TemporaryDirectory() as output:
        settings = {
            "model": args.folder / "model",
            "output": output,
            # Stopped long before the end, where a run saves its model and stops generating ahead.
            "steps": 2 * steps,
            "reward": f"{workloads.__file__}:coin",
            "data.train": args.folder / "prompts.jsonl",
            "data.max_prompt_tokens": 2 * workload.prompt_tokens,
            "rollout.prompts": workload.prompts,
            "rollout.samples": workload.samples,
            "rollout.max_tokens": workload.max_tokens,
            "rollout.top_p": workload.top_p,
            "optim.lr": workloads.LEARNING_RATE,
        }
        settings |= {"lora.rank": workload.lora_rank} if workload.lora_rank else {}
        settings |= {"algorithm.advantage": "batch"} if workload.samples == 1 else {}
        flags = [f"--{key}={value}" for key, value in settings.items()]
        ends = step_ends([*flags, *passed_on], steps)
        lines = Path(output, "metrics.jsonl").read_text().splitlines()

    timed = [json.loads(line) for line in lines[WARM_UP:steps]]
    known = {name: [step[name] for step in timed if step[name] is not None] for name in MEDIANS}
    medians = {name: round(statistics.median(found), 6) for name, found in known.items() if found}
    tokens, seconds = sum(step["trained_tokens"] for step in timed), ends[-1] - ends[WARM_UP - 1]
    workloads.report(tokens, seconds, len(timed), first_step_end_s=round(ends[0], 1), **medians)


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
