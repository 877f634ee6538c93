"""Every private API of torch and transformers that Rollwise uses, each behind a named function.

A release of either library may move or change any of these. tests/test_internals.py has a test for
each, and checks that no other module uses one. The exception is rollwise_worker.py, which runs
inside vLLM and cannot import Rollwise.

transformers and torch's compiler take seconds to import, so only the functions that need them do.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Do `targets[i].copy_(sources[i])` for every i, in as few kernels as torch can."""
    torch._foreach_copy_(targets, sources)


def tree_leaves(tree: Any) -> list[Any]:
    """Return the values inside nested tuples, lists and dicts."""
    return _pytree.tree_leaves(tree)


def stored_shard(dtensor: Any) -> Any:
    """Return the very tensor that holds a DTensor's local shard. `to_local` may return a view."""
    return dtensor._local_tensor


def set_expandable_segments(enabled: bool, *others: str) -> None:
    """Set the allocator's `expandable_segments`. It resets each option that `others` lacks."""
    settings = ",".join([*others, f"expandable_segments:{enabled}"])
    torch._C._accelerator_setAllocatorSettings(settings)


def native_library() -> str:
    """Return the path of torch's extension module, which links to the OpenMP that torch uses."""
    return torch._C.__file__


def onednn_supports_bfloat16() -> bool:
    """Return whether oneDNN has bfloat16 matmuls for this CPU."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_pack(weight: Tensor) -> Tensor:
    """Return a copy of a linear layer's weight, [out, in], in oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight)


def onednn_linear(hidden: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """Return `hidden @ weight.T + bias`, where `packed` is `onednn_pack(weight)`."""
    return torch.ops.mkldnn._linear_pointwise(hidden, packed, bias, "none", [], "")


def allow_recompiles(count: int) -> None:
    """Let `torch.compile` keep at least `count` versions of a function, in this thread."""
    if torch._dynamo.config.recompile_limit < count:
        torch._dynamo.config.recompile_limit = count


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Ask `torch.compile` to treat the size of `dim` as dynamic, where it can."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def graph_pass_base() -> Any:
    """Return the base class of a custom Inductor pass, which defines `__call__` and `uuid`."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def source_hash(path: str) -> bytes:
    """Return a hash of a source file, to serve as a pass's `uuid` in Inductor's cache."""
    from torch._inductor.custom_graph_pass import get_hash_for_files

    return get_hash_for_files((path,))


def to_checkpoint_format(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming and the fusing of experts that transformers did as it loaded `model`.

    `weights` may be just one layer's. A tensor that is only renamed is returned as the same object.
    """
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, weights)


def attention_implementation(model: Any) -> str:
    """Return the name of the attention function that the model calls, such as "sdpa"."""
    return model.config._attn_implementation


def set_attention_implementation(model: Any, name: str) -> None:
    """Make the model call the function that `AttentionInterface` has under `name`."""
    model.config._attn_implementation = name


def supports_attention_backend(model: Any) -> bool:
    """Return whether the model passes its keyword arguments on to a custom attention function."""
    return getattr(model, "_supports_attention_backend", False)


def is_stateful(model: Any) -> bool:
    """Return whether the model is flagged as having recurrent layers.

    transformers 5.5 has this flag and 5.27 does not, so check the config's `layer_types` too.
    """
    return getattr(model, "_is_stateful", False)


def float32_modules(model: Any) -> list[str]:
    """Return the substrings that name the parameters which the model always keeps in float32."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def layer_class_names(model: Any) -> list[str]:
    """Return the classes that the model never splits across devices, which are its layers."""
    return list(getattr(model, "_no_split_modules", None) or ())


def is_remote_code(model: Any) -> bool:
    """Return whether the model's class came with its checkpoint, and so must be saved with it."""
    return bool(model._auto_class)


def optional_file(model: str, file: str, **options: Any) -> str | None:
    """Return the local path of a model's file, or None if it has none.

    Offline, a file that is not in the cache counts as missing. `options` go to `cached_file`.
    """
    from transformers.utils import cached_file

    return cached_file(
        model,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **options,
    )


def forget_weight_conversions(model: Any) -> None:
    """Make `to_checkpoint_format` undo only what is usual for the model's type.

    It otherwise also undoes a `key_mapping`, and quantizes again what was dequantized.
    """
    model._weight_conversions = None


def expert_rows_are_outputs(layer: Any) -> bool:
    """Return whether peft's wrapper of a fused weight takes it as [experts, out, in].

    Otherwise it takes it as [experts, in, out], as peft 0.18 does with all of them.
    """
    return getattr(layer, "_did_swap_in_out_features", False)
