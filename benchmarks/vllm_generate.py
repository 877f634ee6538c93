"""Time vLLM's generation alone, which no synchronous trainer on vLLM can beat.

    python benchmarks/vllm_generate.py math FOLDER

Token ids go in, and come out with their log-probabilities. There is no HTTP, text or training.
"""

import json
import time

import vllm

import workloads

WARM_UP = 1


def main() -> None:
    """Generate the workload's batches with vLLM, and report those after the warm-up."""
    parser = workloads.command_line(__doc__, WARM_UP)
    parser.add_argument("--vllm-memory", type=float, default=0.4)
    parser.add_argument("--vllm-options", type=json.loads, default={}, help="JSON, for vllm.LLM")
    args = parser.parse_args()
    workload = workloads.prepare(args)
    engine = vllm.LLM(
        str(args.folder / "model"),
        gpu_memory_utilization=args.vllm_memory,
        max_model_len=2 * workload.prompt_tokens + workload.max_tokens,
        max_num_seqs=workload.prompts * workload.samples,
        logprobs_mode="processed_logprobs",
        language_model_only=True,
        **args.vllm_options,
    )
    asked = {"n": workload.samples, "top_p": workload.top_p, "max_tokens": workload.max_tokens}
    sampling = vllm.SamplingParams(**asked, logprobs=0, detokenize=False)
    encode, rows = engine.get_tokenizer().encode, iter(workloads.read_prompts(args.folder))

    def one_step() -> tuple[int, float]:
        texts = (next(rows)["prompt"] for _ in range(workload.prompts))
        prompts = [{"prompt_token_ids": encode(text)} for text in texts]
        began = time.perf_counter()
        replies = engine.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - began
        return sum(len(one.token_ids) for reply in replies for one in reply.outputs), seconds

    timed = [one_step() for _ in range(WARM_UP + args.steps)][WARM_UP:]
    tokens, seconds = map(sum, zip(*timed, strict=True))
    workloads.report(tokens, seconds, args.steps)


if __name__ == "__main__":
    main()
