"""The in-process engine: a scheduler, a paged KV cache, attention kernels and a sampler.

A request is a prompt with some of its samples, and each sample is one row of the decode batch (a
sequence, in vLLM's terms). The trunk is the prompt without its last token; the rows of a request
share its KV pages. A burst is a run of decode steps whose tokens the host reads together. In
a model with Gated DeltaNet layers, each running row also has a state slot.

In a run with episodes, pages and states outlive their requests, in a prefix cache. A request then
has one row, and its prefill is an extension: the tokens that follow the prefix that was cached.
Layers with a sliding window may keep their keys in a smaller pool, in which a page has a twin.
"""
