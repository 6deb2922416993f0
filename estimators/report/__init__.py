"""Writes a model's metrics, charts and feature importances as one HTML page."""

from estimators.report.page import write_report

__all__ = ["write_report"]
