"""Compute the least time that an on-policy step of a workload can take on an H200.

    python benchmarks/floor.py math

Each decode step takes as long as its reads of memory or its arithmetic, whichever is longer.
Prefill and training take as long as their arithmetic. A group's prompt counts once throughout.
A Gated DeltaNet layer reads and writes each running row's float32 state once in a decode step, and
does three products with it for each token. A layer with a window reads only the keys inside it, and
one that shares another's keys reads them again. Each token's experts are uniformly random.
"""

from collections import Counter
from dataclasses import dataclass, field

import workloads

BYTES_PER_S, FLOP_PER_S = 4.3e12, 790e12  # measured: a large copy, and a large bfloat16 product


def main() -> None:
    """Print the floor of the workload that the command line names."""
    workload = workloads.chosen(workloads.workload_line(__doc__).parse_args())
    if not isinstance(shape := workload.model, workloads.Shape):
        raise SystemExit("this workload has no known response lengths")
    tokens, rollout, training = floor(workload, shape)
    split = {"rollout_s": round(rollout, 2), "train_s": round(training, 2)}
    workloads.report(tokens, rollout + training, 1, **split)


@dataclass
class Sizes:
    """What a token goes through, summed over the layers. Weights and states count numbers."""

    mixing: int = 0  # weights that every token uses, without the head
    experts: int = 0  # the weights of all experts
    state: int = 0  # of each sequence
    queries: Counter[int] = field(default_factory=Counter)  # widths, by window; 0 is no window
    keys: Counter[int] = field(default_factory=Counter)


def sizes_of(shape: workloads.Shape) -> Sizes:
    """Add up the layers of a shape."""
    sizes, hidden = Sizes(), shape.hidden_size
    for layer in range(shape.num_hidden_layers):
        full = shape.is_full(layer)
        shares_keys = layer >= shape.num_hidden_layers - shape.kv_shared_layers
        mlp = 3 * hidden * shape.intermediate_size * (2 if shares_keys else 1)
        sizes.experts += mlp * shape.experts
        sizes.mixing += (0 if shape.experts else mlp) + 3 * hidden * shape.per_layer_dim
        if shape.delta_heads and not full:
            # A head projects a query, key, value, gate and output, a decay and a beta.
            sizes.mixing += hidden * shape.delta_heads * (5 * workloads.DELTA_DIM + 2)
            sizes.state += shape.delta_heads * workloads.DELTA_DIM**2
            continue
        dim = (full and shape.full_head_dim) or shape.head_dim
        queries, keys = shape.num_attention_heads * dim, shape.num_key_value_heads * dim
        sizes.mixing += 2 * hidden * (queries + (0 if shares_keys else keys))
        sizes.mixing += hidden * queries if shape.delta_heads else 0  # the output gate
        sizes.queries[0 if full else shape.window] += queries
        sizes.keys[0 if full else shape.window] += keys
    return sizes


def floor(workload: workloads.Workload, shape: workloads.Shape) -> tuple[float, float, float]:
    """Return the expected response tokens, seconds of rollout and seconds of training."""
    sizes, prompt = sizes_of(shape), workload.prompt_tokens
    head, state = shape.hidden_size * shape.vocab_size, sizes.state
    share = shape.active_experts / shape.experts if shape.experts else 0
    body, rows = sizes.mixing + sizes.experts * share, workload.prompts * workload.samples

    def some_of(count: int, chance: float) -> float:
        return 1 - (1 - chance) ** count

    def seen(length: int, window: int) -> int:
        return min(length, window or length)

    def attention(length: int) -> int:
        """Return the arithmetic of one token's attention, after `length` tokens."""
        return sum(4 * width * seen(length, window) for window, width in sizes.queries.items())

    tokens = attending = decoding = 0.0
    for place in range(workload.max_tokens):
        alive = (1 - 1 / workload.response_tokens) ** place
        groups = workload.prompts * some_of(workload.samples, alive)
        weights = (sizes.mixing + head) * some_of(rows, alive)
        weights += sizes.experts * some_of(rows, alive * share)
        cached = 0.0
        for window, width in sizes.keys.items():
            own = seen(place, window)
            cached += (
                2 * width * (rows * alive * own + groups * (seen(prompt + place, window) - own))
            )
        work = rows * alive * (2 * (body + head + 3 * state) + attention(prompt + place))
        moved = 2 * (weights + cached) + 2 * 4 * state * rows * alive
        decoding += max(moved / BYTES_PER_S, work / FLOP_PER_S)
        tokens += rows * alive
        attending += rows * alive * attention(prompt + place)

    prompt_tokens, passes = workload.prompts * prompt, 2 if workload.lora_rank else 3
    attending_in_prompts = workload.prompts * sum(map(attention, range(prompt)))
    prefill = 2 * (body + 3 * state) * prompt_tokens + attending_in_prompts
    training = 2 * passes * (body * (tokens + prompt_tokens) + head * tokens)
    training += 3 * (attending + attending_in_prompts)
    training += 3 * 2 * 3 * state * (tokens + prompt_tokens)
    return tokens, decoding + prefill / FLOP_PER_S, training / FLOP_PER_S


if __name__ == "__main__":
    main()
