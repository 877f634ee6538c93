"""The exceptions that Rollwise raises."""


class RollwiseError(Exception):
    """A failure that the user can act on. The command line prints it without a traceback."""


class EpisodeError(RollwiseError):
    """An episode's tools, environment or agent failed. Other episodes can go on."""


class RankLostError(RollwiseError):
    """A learner process died, hung or fell out of step. The run can restart from a checkpoint."""

    def __init__(self, message: str, trainer: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.trainer = trainer or {}  # settings that would keep it from happening again
