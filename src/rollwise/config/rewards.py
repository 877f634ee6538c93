"""The settings of rewards."""

from pydantic import Field

from rollwise.config.base import Function, Section

Reward = Function


class GradingConfig(Section):
    workers: int | None = Field(default=None, ge=0)
    """Reward processes; 0 calls the reward in this process. By default half the cores, up to 8."""
    timeout: float = Field(default=60.0, gt=0)
    """Seconds after which a reward call is killed and its samples are left unscored."""
