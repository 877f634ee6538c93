"""The in-process engine: a scheduler, a KV cache, an attention kernel and a sampler."""
