"""The `ridgeline` command. Commands import torch themselves, so that `--help` is quick."""

import typer

from . import index
from .bench import bench
from .eval import evaluate
from .solution import solution
from .tune import tune

# Without Rich's boxes, help and usage errors read the same in a log as in a terminal.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback()
def main() -> None:
    """Fast LLM inference kernels for PyTorch, with the evidence that they are right and fast."""


app.command()(bench)
app.command()(tune)
app.command("eval")(evaluate)
app.command()(solution)
app.add_typer(index.app, name="index")
