"""The text, tables and progress bar that `bench` and `eval` show."""

import io

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

LOG_WIDTH = 130


def make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False)
    if isinstance(console.file, io.TextIOWrapper):
        console.file.reconfigure(errors="replace")  # an ASCII locale has no µ
    if not console.is_terminal:
        console.width = LOG_WIDTH  # a log has no edge to wrap at
    return console


def plain(text: str, style: str = "") -> Text:
    """What a file or a solution wrote: not markup, and with no control characters to rewrite the terminal."""
    return Text("".join(c if c.isprintable() or c == "\n" else " " for c in text), style)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def make_table(*headers: str, labels: tuple[int, ...]) -> Table:
    """The columns at `labels` hold words, and may fold. The others hold figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        is_label = index in labels
        table.add_column(
            plain(header), justify="left" if is_label else "right", no_wrap=not is_label, overflow="fold"
        )
    return table


def progress_bar(console: Console) -> Progress:
    """It has no refresh thread, which would compete with the code being timed."""
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def format_time(us: float | None) -> str:
    if us is None:
        return "-"
    value, unit = (us, "µs") if us < 1e3 else (us / 1e3, "ms") if us < 1e6 else (us / 1e6, "s")
    return f"{_digits(value)} {unit}"


def format_rate(per_second: float, unit: str) -> str:
    value, prefix = (per_second / 1e12, "T") if per_second >= 1e12 else (per_second / 1e9, "G")
    return f"{_digits(value)} {prefix}{unit}"


def format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"[{'green' if ratio >= 1 else 'red'}]{ratio:.2f}×[/]"


def format_share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _digits(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
