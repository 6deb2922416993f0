"""Registers the commands, and turns what goes wrong in them into a message and a status."""

import contextlib
import functools
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import estimators
from estimators.cli import evaluate, export, init, inspect, predict, schema, serve, train
from estimators.cli.compile_cache import use_compile_cache
from estimators.cli.console import clean_logs
from estimators.errors import EstimatorsError

_MISTAKE, _INTERRUPTED = 2, 130

# Rich's help page alone would take longer to import than all the rest.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(estimators.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Train, evaluate and ship models over feature columns."""


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with clean_logs():
                command(**arguments)
                sys.stdout.flush()
        except BrokenPipeError:
            _discard_output()
        except KeyboardInterrupt:
            raise typer.Exit(_INTERRUPTED) from None
        except (EstimatorsError, OSError) as error:
            typer.echo(f"Error: {_message(error)}", err=True)
            raise typer.Exit(_MISTAKE) from None

    return run


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)


def _discard_output() -> None:
    """The reader has seen enough. Python would complain when it flushes the rest at exit."""
    with contextlib.suppress(io.UnsupportedOperation):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


for _module in (init, train, evaluate, predict, inspect, export, serve, schema):
    app.command(_module.__name__.rpartition(".")[2])(_guarded(_module.command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a letter of the data.
        sys.stdout.reconfigure(errors="backslashreplace")
    _collect_seldom()
    use_compile_cache()
    try:
        app(prog_name="estimators")
    finally:
        gc.freeze()  # Python would search every object for garbage several times as it exits.


def _collect_seldom() -> None:
    """Imports and tracing make most of a million objects, and hardly any garbage."""
    gc.set_threshold(1_000_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(200_000))
