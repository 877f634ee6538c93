"""The settings of what a run reports."""

from rollwise.config.base import Section


class ReportConfig(Section):
    pass
