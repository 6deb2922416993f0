"""An evaluation as one HTML page."""

from estimators.report.page import write_report

__all__ = ["write_report"]
