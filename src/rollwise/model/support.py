"""The start-up check that the fast path computes what the model's own forward pass computes."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from rollwise.device import internals
from rollwise.errors import RollwiseError
from rollwise.model.attention import Scoring, SegmentLayout, hidden_states, our_attention
from rollwise.model.gated_delta_modules import delta_modules
from rollwise.model.head import ChunkedHead
from rollwise.model.packing import Pack, Tree
from rollwise.model.padding_probe import PaddingSupport, probe_padding

TOLERANCE = 1e-3  # relative; float32 rounding stays far below it
MAX_HEAD_DIM = 512
_PROMPT = 7  # tokens in the probe's prompt
_RESPONSES = (5, 6)  # tokens in each of its responses


@dataclass(frozen=True)
class AttentionLayer:
    """A layer with softmax attention."""

    name: str  # of its attention module
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scoring: Scoring
    sinks: bool = False  # whether each head has a learned score that joins its softmax
    keys_from: str | None = None  # an earlier layer, if this one reads its keys and values


@dataclass(frozen=True)
class DeltaLayer:
    """A layer with Gated DeltaNet, which has a state of fixed size in place of a KV cache."""

    name: str  # of its Gated DeltaNet module
    key_heads: int
    value_heads: int
    key_dim: int  # of one head
    value_dim: int  # of one head
    conv_width: int
    conv_channels: int


@dataclass(frozen=True)
class ModelSupport:
    """Which of Rollwise's optimisations a model supports."""

    chunked_head: bool  # the logits are our head applied to the last hidden states
    layers: tuple[AttentionLayer | DeltaLayer, ...] = ()  # in order; none on the plain path
    reason: str = ""  # why the model takes the plain path
    # Probed for every model that trains or generates on the plain path.
    padding: PaddingSupport = field(default_factory=PaddingSupport)

    @property
    def fast(self) -> bool:
        """Whether the model can take the fast path: packed sequences with shared prefixes."""
        return bool(self.layers)

    @property
    def delta_layers(self) -> tuple[DeltaLayer, ...]:
        """The Gated DeltaNet layers, in order."""
        return tuple(layer for layer in self.layers if isinstance(layer, DeltaLayer))

    @property
    def attention_layers(self) -> tuple[AttentionLayer, ...]:
        """The layers with softmax attention, in order."""
        return tuple(layer for layer in self.layers if isinstance(layer, AttentionLayer))

    @property
    def paged(self) -> bool:
        """Whether the embedded engine can decode over its paged cache.

        Latent attention, whose values are narrower than its keys, cannot.
        """
        layers = self.attention_layers
        return bool(layers) and all(layer.key_dim == layer.value_dim for layer in layers)


@torch.no_grad()
def probe_support(model: Any, wanted: bool = True) -> ModelSupport:
    """Return what a float32 model supports, by comparing logits on a few random tokens.

    `wanted` is whether the fast path should be tried at all.
    """
    _require_shared_keys(model)
    support = _probe_fast_path(model, wanted)
    if support.paged:
        return support
    return replace(support, padding=probe_padding(model))


def _require_shared_keys(model: Any) -> None:
    """Refuse a transformers in which layers share their keys only while there is a cache."""
    if not getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):
        return
    ids = torch.arange(_PROMPT, device=model.device)[None]
    without, with_cache = (model(input_ids=ids, use_cache=use).logits for use in (False, True))
    if not _close(without, with_cache):
        raise RollwiseError(
            "this version of transformers computes the model's layers with shared keys wrongly in "
            "training; run `pip install --upgrade transformers`"
        )


def _probe_fast_path(model: Any, wanted: bool) -> ModelSupport:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    generator = torch.Generator().manual_seed(0)
    prompt, *responses = (
        torch.randint(vocabulary, (length,), generator=generator).tolist()
        for length in (_PROMPT, *_RESPONSES)
    )
    sequences = [torch.tensor([prompt + r[:-1]], device=model.device) for r in responses]
    expected = torch.cat(
        [model(input_ids=ids, use_cache=False).logits[0, _PROMPT - 1 :] for ids in sequences]
    )
    if not _head_fits(model, sequences[0], expected[: _RESPONSES[0]]):
        return ModelSupport(
            False, reason="its logits are not a plain projection of its hidden states"
        )
    if not wanted:
        return ModelSupport(True, reason="trainer.fast_path is off")
    if reason := _reason_in_config(model):
        return ModelSupport(True, reason=reason)

    pack = Pack.of([Tree.predicting(prompt, responses)])
    layout = _RecordingLayout(pack, model)
    tokens = torch.as_tensor(pack.tokens, device=model.device)
    positions = torch.as_tensor(pack.positions, device=model.device)
    try:
        with our_attention(model):
            hidden = hidden_states(model, tokens, positions, layout)
    except Exception as error:  # model code can refuse in any way
        return ModelSupport(True, reason=f"its attention cannot be replaced ({error})")
    if reason := _reason_in_layers(model.config.get_text_config(), layout.layers):
        return ModelSupport(True, reason=reason)
    if not _close(ChunkedHead(model).logits(hidden[pack.scored_rows]), expected):
        return ModelSupport(True, reason="packing changes its logits")
    return ModelSupport(True, tuple(layout.layers))


class _RecordingLayout(SegmentLayout):
    """A layout that also describes each layer that calls it."""

    def __init__(self, pack: Pack, model: nn.Module) -> None:
        super().__init__(pack)
        self._names = {module: name for name, module in model.named_modules()}
        self._keys: dict[str, Tensor] = {}  # kept alive, so that no two have the same address
        self.layers: list[AttentionLayer | DeltaLayer] = []

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        sizes = (query.shape[1], key.shape[1], key.shape[2], value.shape[2])
        name = self._names[module]
        keys_from = next((other for other, seen in self._keys.items() if key.is_set_to(seen)), None)
        self._keys[name] = key
        self.layers.append(AttentionLayer(name, *sizes, scoring, sinks is not None, keys_from))
        return super().attend(module, query, key, value, scoring, sinks)

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        heads = (module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim)
        conv = (module.conv_kernel_size, module.conv_dim)
        self.layers.append(DeltaLayer(self._names[module], *heads, *conv))
        return super().gated_delta(module, mixed_qkv, log_decay, beta)


def _head_fits(model: Any, sequence: Tensor, expected: Tensor) -> bool:
    """Return whether the chunked head gives the `expected` logits at the end of `sequence`."""
    if type(model.get_output_embeddings()) is not nn.Linear or model.base_model is model:
        return False
    hidden = model.base_model(input_ids=sequence, use_cache=False)[0][0, -len(expected) :]
    head = ChunkedHead(model)
    return hidden.shape[-1] == head.projection.in_features and _close(head.logits(hidden), expected)


def _reason_in_config(model: Any) -> str:
    """Return a reason against the fast path that a short probe cannot show, or ""."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    has_delta = bool(delta_modules(model))
    if has_delta:
        kinds.discard("linear_attention")
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {min(others).replace('_', ' ')} layers"
    if internals.is_stateful(model) and not has_delta:
        return "it has recurrent layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "it attends to chunks or to selected tokens"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return "its rotary embedding changes with the sequence length"
    # The models with Gated DeltaNet do pass their keyword arguments on, but do not declare it.
    if not internals.supports_attention_backend(model) and not has_delta:
        return "its attention cannot be replaced"
    return ""


def _reason_in_layers(config: Any, layers: list[AttentionLayer | DeltaLayer]) -> str:
    """Return how the layers' calls of the layout differ from what the config says, or ""."""
    count = config.num_hidden_layers
    if len(layers) != count or len({layer.name for layer in layers}) != count:
        return "not every layer has exactly one attention"
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * count
    softcap = getattr(config, "attn_logit_softcapping", None) or 0.0
    for layer, kind in zip(layers, kinds, strict=False):
        if isinstance(layer, DeltaLayer):
            continue
        if not layer.value_dim <= layer.key_dim <= MAX_HEAD_DIM:
            return f"its keys are narrower than its values, or wider than {MAX_HEAD_DIM}"
        if layer.scoring.window != (window if kind == "sliding_attention" else 0):
            return "it applies its sliding window through a mask"
        if layer.scoring.softcap != softcap:
            return "it applies its soft cap outside the attention function"
    return ""


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    # Centred, since a shift of all logits changes no probability but would loosen the bound.
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return bool((actual - expected).norm() <= TOLERANCE * spread)
