"""The `estimators` command. Each subcommand imports what is heavy only when it runs."""

from estimators.cli.app import main

__all__ = ["main"]
