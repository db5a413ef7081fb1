"""Tables of measured launch configurations, one for each GPU model.

The user's table, which `ridgeline tune` writes, comes before the package's. With neither, a rule chooses.
"""

import hashlib
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ..._cache import cache_root
from . import hopper
from .device import Gpu

FORMAT = 1
SHIPPED = Path(__file__).with_name("measured")
REACH = 1.5  # an entry serves sizes up to this factor from its own

Entry = dict[str, Any]  # op, shape, sizes and config


class Choice(NamedTuple):
    """A configuration, and the call that it was chosen for."""

    op: str
    shape: Any  # what a model fixes, as a named tuple
    sizes: tuple[int, ...]  # what changes from call to call
    config: Any


_interceptor: ContextVar[Callable[[Choice], Any] | None] = ContextVar("interceptor", default=None)
_revision = 0


CHOOSERS: dict[str, "Chooser[Any]"] = {}  # by op, of those that have been imported


@dataclass(eq=False)
class Chooser[Config]:
    """An op's ways to a launch configuration."""

    op: str
    config_type: Callable[..., Config]
    rule: Callable[..., Config]  # `rule(gpu, shape, *sizes)` chooses where no table has an entry
    candidates: Callable[[Gpu, Choice], Iterable[Config]]  # what `ridgeline tune` tries
    # Settings that hardly interact with the tile. Each group's combinations are tried on the best tile alone.
    refinements: Sequence[Mapping[str, Sequence[Any]]] = ()

    def __post_init__(self) -> None:
        CHOOSERS[self.op] = self

    def choose(self, gpu: Gpu, shape: Any, sizes: tuple[int, ...]) -> Config:
        config = _look_up(self, gpu, shape, sizes)
        interceptor = _interceptor.get()
        return config if interceptor is None else interceptor(Choice(self.op, shape, sizes, config))


def vary(configs: Iterable[Any], **values: Iterable[Any]) -> list[Any]:
    """Each configuration with each combination of these settings."""
    return [
        config._replace(**dict(zip(values, setting, strict=True)))
        for config, setting in product(configs, product(*values.values()))
    ]


@contextmanager
def intercept(replace: Callable[[Choice], Any]) -> Iterator[None]:
    """Lets `replace` see each choice made in this context, and return the configuration to use instead."""
    token = _interceptor.set(replace)
    try:
        yield
    finally:
        _interceptor.reset(token)


def revision() -> int | None:
    """Choices stay the same for as long as this does. It is None where they are intercepted."""
    return _revision if _interceptor.get() is None else None


def user_folder() -> Path:
    return cache_root() / "tables"


def path_in(folder: Path, gpu: Gpu) -> Path:
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', gpu.name.lower())}.json"


def save(folder: Path, gpu: Gpu, winners: list[Choice]) -> Path:
    """Adds to the table in `folder`, replacing entries for the same calls."""
    path = path_in(folder, gpu)
    new = [
        {"op": op, "shape": shape._asdict(), "sizes": list(sizes), "config": config._asdict()}
        for op, shape, sizes, config in winners
    ]
    forget()
    by_call = {(e["op"], *e["shape"].values(), *e["sizes"]): e for e in [*_read(path), *new]}
    entries = [by_call[call] for call in sorted(by_call)]
    lines = ",\n".join(map(json.dumps, entries))
    folder.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(f'{{"format": {FORMAT}, "sha256": "{_digest(entries)}", "entries": [\n{lines}\n]}}\n')
    draft.replace(path)
    forget()
    return path


def forget() -> None:
    """Has the tables read again."""
    global _revision
    _revision += 1
    _read.cache_clear()
    _look_up.cache_clear()


@lru_cache(maxsize=4096)
def _look_up[Config](chooser: Chooser[Config], gpu: Gpu, shape: Any, sizes: tuple[int, ...]) -> Config:
    def distance(entry: Entry) -> float:
        return max(abs(math.log(ours / theirs)) for ours, theirs in zip(sizes, entry["sizes"], strict=True))

    for folder in (user_folder(), SHIPPED):
        entries = [
            e for e in _read(path_in(folder, gpu)) if e["op"] == chooser.op and e["shape"] == shape._asdict()
        ]
        nearest = min(entries, key=distance, default=None)
        if nearest is not None and distance(nearest) <= math.log(REACH):
            if not nearest["config"].get("hopper") or hopper.is_importable():
                return chooser.config_type(**nearest["config"])
    return chooser.rule(gpu, shape, *sizes)


@cache
def _read(path: Path) -> list[Entry]:
    try:
        table = json.loads(path.read_bytes())
        if table["format"] != FORMAT:
            raise ValueError(f"expected format {FORMAT}, got {table['format']!r}")
        if table["sha256"] != _digest(table["entries"]):
            raise ValueError("its checksum doesn't match")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        warnings.warn(f"Ignoring the tuning table {path}: {cause}. Run `ridgeline tune` again.", stacklevel=1)
        return []
    return list(table["entries"])


def _digest(entries: list[Entry]) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()
