"""Plain-PyTorch stand-ins for the native CPU ops that vLLM's PyPI wheels lack. For tests only.

The bookkeeping ops compute what vLLM's own kernels (Apache-2.0) compute.
They replace private functions, so they hold for vLLM 0.36.0 and 0.23.0 alone. The HTTP layer,
scheduler, prefix cache, model code, parallelism and weight loaders remain vLLM's own.
"""

import itertools
from importlib.metadata import version

import torch
from torch.nn.functional import scaled_dot_product_attention, silu


def _spans(requests, starts):
    """Each request's row in vLLM's tables, and where its tokens are in the batch."""
    bounds = itertools.pairwise(starts.tolist())
    return [(row, *span) for row, span in zip(requests.tolist(), bounds, strict=False)]


def _slots(blocks, positions, block_size):
    return blocks[positions // block_size].long() * block_size + positions % block_size


def gather_block_table_cpu(table, out, requests, block_counts, _padded):
    for place, row in enumerate(requests.tolist()):
        count = int(block_counts[row])
        out[place, :count] = table[row, :count]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, pad):
    slots.fill_(pad)
    for row, start, end in _spans(requests, starts) if enabled else ():
        slots[start:end] = _slots(table[row], positions[start:end], block_size)


def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt_lengths, computed):
    for row, start, end in _spans(requests, starts):
        done, prompt_length = int(computed[row]), int(prompt_lengths[row])
        if done < prompt_length:
            stop = done + end - start
            ids[start:end] = tokens[row, done:stop]
            following[..., row] = tokens[row, stop] if stop < prompt_length else 0


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for place, (row, start, end) in enumerate(_spans(requests, starts)):
        done = int(computed[row])
        lengths[place] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def combine_sampled_and_draft_tokens_cpu(
    ids, requests, last, starts, lengths, prompt_lengths, _drafts, _offsets, logit_count, _new
):
    spans = _spans(requests, starts)
    assert logit_count == len(spans), "no speculative decoding"
    for place, (row, _, end) in enumerate(spans):
        if lengths[place] > prompt_lengths[row]:
            ids[end - 1] = int(last[row])
    return torch.tensor([end - 1 for _, _, end in spans], dtype=torch.int64)


def post_update_cpu(
    requests, computed, last, bins, sampled, counts, rejected, starts, tokens, totals
):
    for place, row in enumerate(requests.tolist()):
        if row < 0:
            continue
        for token in sampled[place, : int(counts[place])].tolist():
            last[row] = token
            if totals[row] < tokens.shape[1]:
                tokens[row, int(totals[row])] = token
            totals[row] += 1
            if bins is not None:
                bins[row, token] += 1
        scheduled = 0 if starts is None else int(starts[place + 1] - starts[place])
        computed[row] += scheduled - int(rejected[place])


def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for row, start, end in _spans(requests, starts):
        first = int(computed[row]) + 1
        targets = tokens[row, first : first + end - start]
        out[start : start + len(targets)] = targets
    return out


def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, divide, _drafting, _fp64):
    out = logits.argmax(-1)
    for place, row in enumerate(requests.tolist()):
        if (temperature := float(temperatures[row])) > 0:
            seed = hash((int(seeds[row]), int(positions[place]))) % 2**63
            chances = (logits[place].float() / (temperature if divide else 1)).softmax(-1)
            out[place] = chances.multinomial(1, generator=torch.Generator().manual_seed(seed))
    return out


def apply_logit_bias_cpu(
    logits,
    requests,
    positions,
    allowed_counts,
    allowed,
    bias_counts,
    bias_ids,
    biases,
    min_lengths,
    stop_counts,
    _restore,
    stop_ids,
    _check,
):
    for place, row in enumerate(requests.tolist()):
        if count := int(allowed_counts[row]):
            ids = allowed[row, :count].long()
            kept = logits[place, ids]
            logits[place] = -torch.inf
            logits[place, ids] = kept
        count = int(bias_counts[row])
        logits[place, bias_ids[row, :count].long()] += biases[row, :count]
        if positions[place] + 1 < min_lengths[row]:
            logits[place, stop_ids[row, : int(stop_counts[row])].long()] = -torch.inf


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    real = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[real]
    value_cache[blocks, :, offsets] = value[real]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **more
):
    assert more["sliding_window"] == -1 and not more["softcap"]
    assert more["alibi_slopes"] is None and more["s_aux"] is None
    for place, (length, start, end) in enumerate(_spans(seq_lens, query_start_loc)):
        if start == end:
            continue
        blocks = block_table[place, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - end + start)
        queries = query[start:end].transpose(0, 1)[None]
        attended = scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)


def cpu_prepack_moe_weight(weight, _isa):
    return weight


def cpu_fused_moe(
    out, hidden, gate_up, down, gate_up_bias, down_bias, weights, experts, act, _isa, weighted=False
):
    assert act == "silu" and gate_up_bias is None and down_bias is None and not weighted
    total = torch.zeros_like(hidden)
    for expert in experts.unique().tolist():
        rows, ranks = (experts == expert).nonzero(as_tuple=True)
        gate, up = (hidden[rows] @ gate_up[expert].T).chunk(2, -1)
        made = (silu(gate) * up) @ down[expert].T
        total.index_add_(0, rows, made * weights[rows, ranks, None].to(made.dtype))
    out.copy_(total)


def _is_old():
    return version("vllm").startswith("0.23.")


def platform():
    return "vllm.platforms.cpu.CpuPlatform" if _is_old() else None


def register():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    (_register_0_23 if _is_old() else _register_0_36)()


def _register_0_36():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuArchEnum, CpuPlatform

    # This selects the model runner that needs no Triton.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    for name, function in globals().items():
        if name.endswith("_cpu") or name.startswith("cpu_"):
            setattr(_cpu_ops, name, function)


def _register_0_23():
    from vllm import _custom_ops as ops

    def map_slots(starts, positions, table, out, block_size):
        for row, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
            out[start:end] = _slots(table[row], positions[start:end], block_size)

    def attend(sliding_window, **more):
        cpu_attention_with_kv_cache(sliding_window=sliding_window[0], **more)

    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    ops.cpu_attn_get_scheduler_metadata = cpu_attn_get_scheduler_metadata
    ops.cpu_attn_reshape_and_cache = cpu_attn_reshape_and_cache
    ops.cpu_attention_with_kv_cache = attend
