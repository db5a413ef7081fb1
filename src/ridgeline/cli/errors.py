"""How a command ends when something goes wrong: one line on stderr, and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

INTERRUPTED = 130


@contextmanager
def in_one_line(exit_code: int = 2, reports_interrupt: bool = True) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if reports_interrupt:
            typer.echo("Interrupted.", err=True)
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise  # the reader has had enough, which Typer takes quietly
    except (ModuleNotFoundError, OSError, ValueError) as error:
        from ..measure.screen import plain

        typer.echo(f"error: {plain(' '.join(_cause(error).splitlines()))}", err=True)
        raise typer.Exit(exit_code) from None


def _cause(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"this command needs {error.name}; pip install it"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
