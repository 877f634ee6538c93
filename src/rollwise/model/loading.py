"""Reading a transformers model, and writing it back."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rollwise.errors import RollwiseError


@dataclass(frozen=True)
class ModelFiles:
    """Everything about a model that can be known without loading its weights."""

    name: str
    config: Any  # of the text model
    tokenizer: Any
    eos_ids: frozenset[int]
    multimodal: bool

    @classmethod
    def open(cls, name: str) -> Self:
        transformers.logging.disable_progress_bar()
        with _loading(name):
            whole = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = load_tokenizer(name)
        config = whole.get_text_config()
        sources = [tokenizer, whole, config]
        with contextlib.suppress(OSError):  # the file is optional
            sources.append(GenerationConfig.from_pretrained(name))
        declared = [getattr(source, "eos_token_id", None) for source in sources]
        ids = {i for value in declared for i in (value if isinstance(value, list) else [value])}
        return cls(
            name, config, tokenizer, frozenset(i for i in ids if i is not None), whole is not config
        )

    @property
    def context_length(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    def cache_bytes_per_token(self, dtype: torch.dtype) -> int:
        """The size of a token's keys and values, if every layer is plain attention."""
        heads = getattr(self.config, "num_attention_heads", 1)
        kv_heads = getattr(self.config, "num_key_value_heads", None) or heads
        head_dim = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        return 2 * self.config.num_hidden_layers * kv_heads * head_dim * dtype.itemsize

    def load_model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
        """The model, with dropout off."""
        # SDPA has no soft cap, and transformers drops it there without a word.
        capped = getattr(self.config, "attn_logit_softcapping", None)
        with _loading(self.name):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                attn_implementation="eager" if capped else None,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise RollwiseError(
                f"{self.name} lacks {len(missing)} weights of a causal language model, "
                f"such as {missing[0]}"
            )
        return model.to(device).eval()

    def save(self, model: Any, folder: Path) -> None:
        # transformers refuses to save sampling settings that it accepted when loading.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.save_pretrained(folder)
        finally:
            model.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = "folder" if Path(name).is_dir() else "name (there is no such folder)"
        raise RollwiseError(f"cannot load a model from the {where} {name!r}: {error}") from None
