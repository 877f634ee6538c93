"""Opening and loading a model: its config, its tokenizer and the weights that it starts with."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rollwise.checkpoints.reading import Checkpoint
from rollwise.config import LoraConfig
from rollwise.data.templates import call_ends, turn_end
from rollwise.device import internals
from rollwise.errors import RollwiseError
from rollwise.model import embeddings, wrappers
from rollwise.model.hub import file_of, loading
from rollwise.model.own_experts import OwnRows, load_own_experts
from rollwise.model.precision import cast_parameters, load_rounded
from rollwise.model.saved_adapter import SavedAdapter
from rollwise.model.sources import ModelSource, resolve
from rollwise.model.stored import StoredTensors

PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
DEQUANTIZED = ("fp8", "mxfp4")  # the formats that transformers can turn back into plain weights


@dataclass(frozen=True)
class ModelFiles:
    """Everything about a model that can be known without loading its weights."""

    source: ModelSource
    config: Any  # of the text model, without what single layers override
    tokenizer: Any
    eos_ids: frozenset[int]
    multimodal: bool
    trusted: bool  # whether its own Python code may run
    template_is_processors: bool = False  # whether the chat template came from a processor file
    wrapper: Any = None  # the whole model's config, if only the text model inside it is loaded

    @classmethod
    def open(cls, name: str, trusted: bool = False) -> Self:
        """Open a model or a peft adapter, as a folder or on the hub, or a checkpoint's folder."""
        return cls.from_source(resolve(name), trusted)

    @classmethod
    def from_source(cls, source: ModelSource, trusted: bool = False) -> Self:
        """Read the config and the tokenizer. The token that ends a turn counts as an EOS id."""
        transformers.logging.disable_progress_bar()
        name = source.base
        with loading(name):
            whole = AutoConfig.from_pretrained(name, trust_remote_code=trusted)
        tokenizer, template_is_processors = _tokenizer_with_template(source.tokenizer, trusted)
        wrapper = whole if _text_model_is_enough(whole, source) else None
        config = wrappers.text_config(whole) if wrapper else whole.get_text_config()
        if getattr(config, "is_heterogeneous", False):
            # Otherwise a size that some layers override, as in Gemma 4, cannot be read at all.
            config.per_layer_config = None
        shapes = source.weights.weight_shapes() if source.weights else {}
        if source.adapter:
            shapes |= source.adapter.shapes()
        if size := embeddings.vocabulary_size(shapes):
            config.vocab_size = size

        declarers = [tokenizer, whole, config]
        with contextlib.suppress(OSError):  # the file is optional
            declarers.append(GenerationConfig.from_pretrained(name))
        ids = [turn_end(tokenizer), *call_ends(tokenizer)]
        for declarer in declarers:
            declared = getattr(declarer, "eos_token_id", None)
            ids += declared if isinstance(declared, list) else [declared]
        eos_ids = frozenset(token for token in ids if token is not None)
        multimodal = whole is not config
        return cls(
            source, config, tokenizer, eos_ids, multimodal, trusted, template_is_processors, wrapper
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process reads the files itself, but does not verify a checkpoint again.
        return self.from_source, (self.source, self.trusted)

    @property
    def name(self) -> str:
        """The folder or hub name of the base model, on which vLLM can be launched."""
        return self.source.base

    @property
    def adapter(self) -> SavedAdapter | None:
        """The adapter that the model starts with, if it has one."""
        if self.source.adapter is None:
            return None
        unwraps = self.is_wrapped and self.source.adapter.is_for_wrapper()
        return dataclasses.replace(self.source.adapter, tokenizer=self.tokenizer, unwraps=unwraps)

    @property
    def is_wrapped(self) -> bool:
        """Whether the model that is loaded is only the text model of what the files hold."""
        return self.wrapper is not None

    @functools.cached_property
    def stored(self) -> StoredTensors:
        """The tensors in the files of the base model."""
        return StoredTensors(self.name)

    def under_own_names(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return a checkpoint of this model, with its tensors named as in the loaded model."""
        return wrappers.WholeModelCheckpoint.of(checkpoint) if self.is_wrapped else checkpoint

    @property
    def is_plain(self) -> bool:
        """Whether `name` alone holds the weights, with no checkpoint or adapter on top."""
        return self.source.weights is None and self.source.adapter is None

    def without_adapter(self) -> Self:
        """Return the files of the model that the starting adapter applies to."""
        return dataclasses.replace(self, source=dataclasses.replace(self.source, adapter=None))

    def origin(self) -> dict[str, Any]:
        """Return what a checkpoint's manifest must hold to find this model's base again."""
        return self.source.origin()

    @property
    def context_length(self) -> int | None:
        """The most tokens that a sequence may have, if the config says."""
        return getattr(self.config, "max_position_embeddings", None)

    @property
    def known_ids(self) -> int:
        """The number of real token ids. Higher ids only pad the embedding matrix."""
        return min(len(self.tokenizer), self.config.vocab_size)

    def cache_bytes_per_token(self, dtype: torch.dtype) -> int:
        """Return the size of a token's KV cache, assuming full attention in every layer."""
        heads = getattr(self.config, "num_attention_heads", 1)
        kv_heads = getattr(self.config, "num_key_value_heads", None) or heads
        head_dim = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        return 2 * self.config.num_hidden_layers * kv_heads * head_dim * dtype.itemsize

    def load_model(
        self,
        device: torch.device,
        dtype: torch.dtype | str = torch.float32,
        own_rows: OwnRows | None = None,
    ) -> Any:
        """Load the model as it starts, with any adapter merged, and with dropout off.

        With `dtype="auto"` nothing is rounded. The weights of a checkpoint, and those with an
        adapter merged into them, are then in float32. With `own_rows`, the model is about to be
        sharded, and the experts of the other ranks may be left at 0.
        """
        is_quantized = bool(getattr(self.config, "quantization_config", None))
        if self.is_plain and own_rows and not is_quantized:
            return load_own_experts(lambda: self._load_base(dtype), own_rows).to(device).eval()
        if self.is_plain:
            return self._load_base(dtype).to(device).eval()
        model = self._load_base(torch.float32)
        if self.source.weights:
            _load_weights(model, self.source.weights)
        if adapter := self.adapter:
            model = adapter.merge_into(model)
        if isinstance(dtype, torch.dtype):
            cast_parameters(model, dtype)
        return model.to(device).eval()

    def _load_base(self, dtype: torch.dtype | str) -> Any:
        # SDPA cannot soft-cap attention logits, and transformers silently skips the cap there.
        capped = getattr(self.config, "attn_logit_softcapping", None)
        with loading(self.name), _only_errors_logged(self.is_wrapped):
            options = self._text_model_options() if self.is_wrapped else {}
            quantization = getattr(self.config, "quantization_config", None) or {}
            dequantizes = quantization.get("quant_method") in DEQUANTIZED
            if dequantizes:
                options["config"] = options.get("config") or AutoConfig.from_pretrained(
                    self.name, trust_remote_code=self.trusted
                )
                options["config"].quantization_config = quantization | {"dequantize": True}
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                attn_implementation="eager" if capped else None,
                trust_remote_code=self.trusted,
                output_loading_info=True,
                **options,
            )
        if missing := sorted(report["missing_keys"]):
            raise RollwiseError(
                f"{self.name} lacks {len(missing)} weights of a causal language model, "
                f"such as {missing[0]}"
            )
        if self.is_wrapped or dequantizes:  # neither of these steps is to be undone when saving
            internals.forget_weight_conversions(model)
        if dequantizes and isinstance(dtype, torch.dtype):
            cast_parameters(model, dtype)  # MXFP4 comes out in bfloat16, whatever was asked for
        return model

    def _text_model_options(self) -> dict[str, Any]:
        """Return the arguments with which `from_pretrained` reads only a wrapper's text model."""
        config, layout = wrappers.text_config(self.wrapper), wrappers.TextLayout.find(self.stored)
        if not layout.has_head and getattr(self.wrapper, "tie_word_embeddings", False):
            config.tie_word_embeddings = True
        return {"config": config, "key_mapping": layout.key_mapping()}


def load_for_training(
    files: ModelFiles,
    lora: LoraConfig | None,
    device: torch.device,
    dtype: torch.dtype,
    sharded: bool,
    own_rows: OwnRows | None = None,
) -> Any:
    """Load the model for the learner, without the adapter that goes on training under `lora`.

    `dtype` is the compute precision. A model that will be sharded stays on the host until then.
    `own_rows` is as in `ModelFiles.load_model`.
    """
    host = torch.device("cpu")
    if lora:
        return load_rounded(files.without_adapter(), host if sharded else device, dtype, own_rows)
    if sharded:
        return files.load_model(host, "auto", own_rows)
    return files.load_model(device, torch.float32)


def _text_model_is_enough(config: Any, source: ModelSource) -> bool:
    """Return whether the model is a wrapper whose towers are just those in the base's files."""
    if not wrappers.is_wrapper(config):
        return False
    if source.weights and wrappers.has_wrapper_names(source.weights.weight_shapes()):
        return False
    adapter = source.adapter
    if not (adapter and adapter.is_for_wrapper() and adapter.changes_towers()):
        return True
    if not wrappers.loads_whole(config):
        raise RollwiseError(
            f"the adapter {adapter.name} changes the vision or audio layers of {source.base}, "
            "and Rollwise loads only its text model. Merge the adapter with peft, and start from "
            "the result"
        )
    return False


@contextlib.contextmanager
def _only_errors_logged(quiet: bool) -> Iterator[None]:
    """Keep transformers from listing a wrapper's towers as unexpected weights, if `quiet`."""
    level = transformers.logging.get_verbosity()
    if quiet:
        transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def load_tokenizer(name: str, trusted: bool) -> Any:
    """Load a model's tokenizer with its chat template, whichever files hold them."""
    return _tokenizer_with_template(name, trusted)[0]


def _tokenizer_with_template(name: str, trusted: bool) -> tuple[Any, bool]:
    """Return the tokenizer, and whether its chat template came from a processor's file."""
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trusted)
        # Where mistral-common is installed it takes over, and it has no Jinja template.
        if type(tokenizer).__name__ == "MistralCommonBackend":
            tokenizer = transformers.TokenizersBackend.from_pretrained(name)
        # With no other tokenizer file, tekken.json loads without its BOS, EOS and template.
        if tokenizer.eos_token is None and (path := file_of(name, "tekken.json")):
            from transformers.integrations.mistral import convert_tekken_tokenizer

            template, tokenizer = tokenizer.chat_template, convert_tekken_tokenizer(path)
            tokenizer.chat_template = template or tokenizer.chat_template
        if tokenizer.chat_template:
            return tokenizer, False
        for file in PROCESSOR_FILES:
            if path := file_of(name, file):
                tokenizer.chat_template = json.loads(Path(path).read_bytes()).get("chat_template")
            if tokenizer.chat_template:
                return tokenizer, True
        return tokenizer, False


def _load_weights(model: Any, checkpoint: Checkpoint) -> None:
    """Replace all the parameters of a float32 model with those of `checkpoint`."""
    shapes = checkpoint.weight_shapes()
    embeddings.resize_vocabulary(model, shapes)
    head = model.get_output_embeddings()
    head_name = next(name for name, module in model.named_modules() if module is head)
    if f"{head_name}.weight" in shapes.keys() - dict(model.named_parameters()).keys():
        embeddings.untie(model, head)
    parameters = {name: parameter.data for name, parameter in model.named_parameters()}
    if unknown := shapes.keys() - parameters.keys():
        raise RollwiseError(
            f"{checkpoint.folder} does not fit its base, {model.name_or_path}, "
            f"which has no {min(unknown)}"
        )
    checkpoint.load_weights_into(parameters)
    model.name_or_path = str(checkpoint.folder.resolve())  # the base that a new adapter names
