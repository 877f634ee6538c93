"""The exceptions that Rollwise raises."""

from pathlib import Path


class RollwiseError(Exception):
    """A failure that the user can act on. The command line prints it without a traceback."""


class EpisodeError(RollwiseError):
    """An episode's tools, environment or agent failed. Other episodes can go on."""


class DamagedCheckpointError(RollwiseError):
    """A checkpoint's files are missing, cut short or altered."""

    def __init__(self, message: str, folder: Path | None = None) -> None:
        super().__init__(message)
        self.folder = folder  # set if the ranks found the damage, as they were about to load it


class RankLostError(RollwiseError):
    """A learner process died, hung or fell out of step. The run can restart from a checkpoint."""

    def __init__(self, message: str, trainer: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.trainer = trainer or {}  # settings that would keep it from happening again
