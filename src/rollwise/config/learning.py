"""The settings of the learner, and of the cluster that it may span."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollwise.config.base import Function, Section, Words

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimConfig(Section):
    """The optimizer and its learning rate."""

    optimizer: Function = "adamw"
    """adamw, or any torch optimizer, such as torch.optim:SGD or file.py:function."""
    args: dict[str, Any] = Field(default={})
    """Further keyword arguments for an optimizer of your choice."""
    lr: float = Field(default=1e-6, ge=0)
    """The learning rate. With LoRA the default is 1e-5."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays towards 0 over the run."""
    warmup_steps: int = Field(default=0, ge=0)
    """The number of steps over which the learning rate first rises linearly."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's beta1 and beta2."""
    weight_decay: float = Field(default=0.0, ge=0)
    """The weight decay."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""

    @property
    def is_adamw(self) -> bool:
        """Whether the optimizer is the built-in one."""
        return self.optimizer == "adamw"

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        if isinstance(self.optimizer, str) and not self.is_adamw and ":" not in self.optimizer:
            raise ValueError(f"optimizer is adamw or like torch.optim:SGD, not {self.optimizer!r}")
        if self.args and self.is_adamw:
            raise ValueError('args needs an optimizer of your choice, such as "torch.optim:AdamW"')
        return self


class TrainerConfig(Section):
    """The learner's devices, precision and use of memory."""

    ranks: int = Field(default=1, ge=1)
    """The number of learner processes, each with one device. More than one needs Ray."""
    shard_size: int | None = Field(default=None, ge=1)
    """The number of ranks over which FSDP shards one copy of the model. By default a node's."""
    restarts: int = Field(default=3, ge=0)
    """How often a run may go back to its last checkpoint after losing a rank."""
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    """The kind of device that the run computes on."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute precision. auto is bfloat16 on accelerators and float32 on a CPU."""
    fast_path: bool = True
    """Pack sequences and compute each group's prompt once, if the model supports that."""
    compile: bool = True
    """Compile the decoder layers with torch.compile, on CUDA."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """The number of tokens in a micro-batch. By default it follows the free memory."""
    activation_checkpointing: bool | None = None
    """Recompute activations in the backward pass. By default only when memory is short."""
    max_logprob_gap: float | None = Field(default=None, gt=0)
    """Stop when logprob_gap exceeds this. By default 0.01 in float32 and 0.3 in bfloat16."""
    router_replay: bool = False
    """In a mixture of experts, train each token with the experts that the sampler chose."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.ranks % (self.shard_size or 1):
            raise ValueError("shard_size must divide ranks")
        return self


class LoraConfig(Section):
    """The LoRA adapters that train in place of the model's own weights."""

    rank: int = Field(default=16, ge=1)
    """The rank of the adapters. Setting any key of `lora` turns LoRA on."""
    alpha: float = Field(default=32.0, gt=0)
    """An adapter's output is scaled by alpha / rank."""
    targets: Words = ()
    """The layers to adapt, such as q_proj or experts. By default the decoder's linear layers."""


class ClusterConfig(Section):
    """The Ray cluster, and how long to wait for it."""

    address: str | None = None
    """A Ray cluster to join, as HOST:PORT or auto. Otherwise several ranks start a local Ray."""
    start_timeout: float = Field(default=600.0, gt=0)
    """Seconds to wait for the cluster's devices to be free."""
    timeout: float = Field(default=3600.0, gt=0)
    """Seconds without progress after which a rank counts as lost."""
