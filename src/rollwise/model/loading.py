"""Reading a transformers model, and writing it back."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from rollwise.errors import RollwiseError


@dataclass(frozen=True)
class ModelFiles:
    """Everything about a model that can be known without loading its weights."""

    name: str
    config: Any  # of the text model
    tokenizer: Any
    eos_ids: frozenset[int]
    multimodal: bool
    trusted: bool  # whether its own Python code may run

    @classmethod
    def open(cls, name: str, trusted: bool = False) -> Self:
        transformers.logging.disable_progress_bar()
        with _loading(name):
            whole = AutoConfig.from_pretrained(name, trust_remote_code=trusted)
        tokenizer = load_tokenizer(name, trusted)
        config = whole.get_text_config()
        sources = [tokenizer, whole, config]
        with contextlib.suppress(OSError):  # the file is optional
            sources.append(GenerationConfig.from_pretrained(name))
        declared = [getattr(source, "eos_token_id", None) for source in sources]
        ids = {i for value in declared for i in (value if isinstance(value, list) else [value])}
        eos_ids = frozenset(i for i in ids if i is not None)
        return cls(name, config, tokenizer, eos_ids, whole is not config, trusted)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.open, (self.name, self.trusted)  # another process reads the files itself

    @property
    def context_length(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    @property
    def known_ids(self) -> int:
        """Ids from here on only pad the vocabulary."""
        return min(len(self.tokenizer), self.config.vocab_size)

    def cache_bytes_per_token(self, dtype: torch.dtype) -> int:
        """The size of a token's keys and values, if every layer is plain attention."""
        heads = getattr(self.config, "num_attention_heads", 1)
        kv_heads = getattr(self.config, "num_key_value_heads", None) or heads
        head_dim = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        return 2 * self.config.num_hidden_layers * kv_heads * head_dim * dtype.itemsize

    def load_model(self, device: torch.device, dtype: torch.dtype | str = torch.float32) -> Any:
        """The model, with dropout off."""
        # SDPA has no soft cap, and transformers drops it there without a word.
        capped = getattr(self.config, "attn_logit_softcapping", None)
        with _loading(self.name):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                attn_implementation="eager" if capped else None,
                trust_remote_code=self.trusted,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise RollwiseError(
                f"{self.name} lacks {len(missing)} weights of a causal language model, "
                f"such as {missing[0]}"
            )
        return model.to(device).eval()

    def save_all_but_weights(self, model: Any, dtype: torch.dtype, folder: Path) -> None:
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], dtype
        if model._auto_class:
            custom_object_save(model, folder, config)
        config.save_pretrained(folder)
        # Its `save_pretrained` refuses sampling settings that it accepted when loading.
        model.generation_config.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)


def load_tokenizer(name: str, trusted: bool) -> Any:
    with _loading(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trusted)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "trust_remote_code=True" in str(error):
            raise RollwiseError(
                f"{name} brings Python code of its own; to run it, set trust_remote_code = true"
            ) from None
        where = "folder" if Path(name).is_dir() else "name (there is no such folder)"
        raise RollwiseError(f"cannot load a model from the {where} {name!r}: {error}") from None
