"""Time TRL's DistillationTrainer with colocated vLLM, and print one JSON line.

    python benchmarks/trl_distillation.py math FOLDER TEACHER_FOLDER

It needs trl, vllm and liger-kernel, and folders written by workloads.py. TRL samples once per
prompt, so each prompt is given as many times as the workload has samples. As in Rollwise, master
weights are float32, the teacher is bfloat16, and the loss is the exact reverse KL.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

from workloads import WORKLOADS

WARM_UP = 1


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--micro-batch", type=int, default=16)
    args = parser.parse_args()
    workload, on_gpu, clock = WORKLOADS[args.workload], torch.cuda.is_available(), Clock()
    per_step = workload.prompts * workload.samples
    lines = (args.folder / "prompts.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines for _ in range(workload.samples)]

    with tempfile.TemporaryDirectory() as output:
        settings = trl.DistillationConfig(
            output_dir=output,
            max_steps=args.steps,
            learning_rate=1e-9,
            beta=1.0,
            shuffle_dataset=False,  # keeps a prompt's copies together, for vLLM's prefix cache
            max_completion_length=workload.max_tokens,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=per_step // args.micro_batch,
            model_init_kwargs={"dtype": "float32"},
            teacher_model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
            bf16=on_gpu,
            use_cpu=not on_gpu,
            gradient_checkpointing=False,
            use_liger_kernel=on_gpu,
            use_vllm=on_gpu,
            vllm_gpu_memory_utilization=0.25,
            vllm_max_model_length=2 * workload.prompt_tokens + workload.max_tokens,
            generation_kwargs={"detokenize": False} if on_gpu else None,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        models = (str(folder / "model") for folder in (args.folder, args.teacher))
        data = datasets.Dataset.from_list(rows)
        trainer = trl.DistillationTrainer(*models, settings, data, callbacks=[clock])
        trainer.train()

    logged = (line.get("completions/mean_length") for line in trainer.state.log_history)
    lengths = [length for length in logged if length][WARM_UP:]
    seconds = clock.ends[-1] - clock.ends[WARM_UP - 1]
    speed, each = per_step * sum(lengths) / seconds, seconds / len(lengths)
    print(json.dumps({"response_tokens_per_s": round(speed), "seconds_per_step": round(each, 3)}))


if __name__ == "__main__":
    main()
