"""Reads a problem's files. A fault is one line that names the file, the line and the field."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from . import sol_format
from .sol_format import (
    MAX_FILE_BYTES,
    Config,
    Definition,
    FieldError,
    Model,
    Solution,
    Source,
    Spec,
    Workload,
)

Warn = Callable[[str], None]

MAX_WARNINGS = 20  # per file, since finding a warning's line takes a pass over the file

_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[\s,:]*")


def read_definition(path: Path, warn: Warn) -> Definition:
    return _Document(path, _read(path)).parse(Definition, warn)


def read_config(path: Path, warn: Warn) -> Config:
    return _Document(path, _read(path)).parse(Config, warn)


def read_workloads(path: Path, definition: Definition, warn: Warn) -> list[Workload]:
    workloads = []
    warned: set[sol_format.Path] = set()
    for number, line in enumerate(_read(path).split("\n"), 1):
        if line.lstrip().startswith("["):
            raise ValueError(f"{path}:{number}: expected a whole workload on each line, got an array")
        if line.strip() == "{":
            raise ValueError(f"{path}:{number}: expected a whole workload on each line, got indented JSON")
        if line.strip():
            document = _Document(path, line, number, warned)
            workload = document.parse(Workload, warn)
            for field, known in (("axes", definition.axes), ("inputs", definition.inputs)):
                for name in getattr(workload, field):
                    if name not in known:
                        document.warn_unknown((field, name), list(known), warn)
            with document.locating():
                workload.check_against(definition)
            _warn_of_conflicts(document, workload, definition, warn)
            workloads.append(workload)
    if not workloads:
        raise ValueError(f"{path}: expected one workload on each line, found none")
    return workloads


def _warn_of_conflicts(document: "_Document", workload: Workload, definition: Definition, warn: Warn) -> None:
    values = definition.resolve(workload.axes)
    for name, given in workload.axes.items():
        axis = definition.axes.get(name)
        if isinstance(axis, sol_format.ConstAxis) and given != axis.value:
            document.warn_once(("axes", name), f"{given} replaces the definition's {axis.value}", warn)
        elif given != values[name]:
            document.warn_once(("axes", name), f"ignored, since its expression gives {values[name]}", warn)


def read_solution(path: Path, definition: Definition, warn: Warn) -> Solution:
    if path.suffix.lower() == ".py":
        return _plain_solution(path, definition)
    document = _Document(path, _read(path))
    solution = document.parse(Solution, warn)
    with document.locating():
        for index, source in enumerate(solution.sources):
            if source.content is None:
                beside = path.parent / source.path
                if not (beside.resolve().is_relative_to(path.parent.resolve()) and beside.is_file()):
                    message = f"no content, and no file {source.path!r} inside {path.parent}"
                    raise FieldError(("sources", index), message)
                source.content = _read(beside)
    if solution.definition != definition.name:
        where = document.locate(("definition",))
        warn(f"{where}: this is a solution to {solution.definition!r}, not to {definition.name!r}")
    return solution


def _plain_solution(path: Path, definition: Definition) -> Solution:
    """A Python file with a `run` function, and the modules and packages beside it that it imports."""
    entry = f"{path.stem}.py"
    contents = {entry: _read(path)}
    imported = list(sol_format.imported_modules(contents[entry]))
    for module in imported:
        package = path.with_name(module)
        is_package = (package / "__init__.py").is_file()
        for file in sorted(package.rglob("*.py")) if is_package else [path.with_name(f"{module}.py")]:
            name = file.relative_to(path.parent).as_posix()
            if name not in contents and file.is_file():
                contents[name] = _read(file)
                imported += sorted(set(sol_format.imported_modules(contents[name])) - set(imported))
    with _Document(path, "").locating():
        spec = Spec(
            languages=["triton" if "triton" in imported else "pytorch"],
            target_hardware=["LOCAL"],
            entry_point=f"{entry}::run",
            destination_passing_style=None,
        )
        sources = [Source(path=name, content=content) for name, content in contents.items()]
        return Solution(name=path.stem, definition=definition.name, author="", spec=spec, sources=sources)


def find_tensors(source: sol_format.SafetensorsInput, folders: list[Path]) -> Path | None:
    """Looks in `folders` and $FLASHINFER_TRACE_DIR, also without the path's leading folders."""
    path = Path(source.path)
    roots = [*folders, *map(Path, filter(None, [os.environ.get("FLASHINFER_TRACE_DIR")]))]
    starts = range(1 if path.is_absolute() else len(path.parts))
    candidates = (root.joinpath(*path.parts[start:]) for root in roots for start in starts)
    return next(filter(os.path.isfile, candidates), None)


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: expected UTF-8 text ({error.reason})") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return text


class _Document:
    """One JSON value, and where it stands in its file."""

    def __init__(
        self, path: Path, text: str, line: int = 1, warned: set[sol_format.Path] | None = None
    ) -> None:
        self.path, self.text, self.line = path, text, line
        self._warned = set() if warned is None else warned

    def parse[M: Model](self, model: type[M], warn: Warn) -> M:
        with self.locating():
            parsed = model.model_validate(json.loads(self.text))
        for field, known in _take_unknown_keys(parsed, ()):
            self.warn_unknown(field, known, warn)
        return parsed

    def warn_unknown(self, field: sol_format.Path, known: list[str], warn: Warn) -> None:
        hint = "".join(
            f"; did you mean {key}?" for key in difflib.get_close_matches(str(field[-1]), known, 1)
        )
        self.warn_once(field, f"unknown key, ignored{hint}", warn)

    def warn_once(self, field: sol_format.Path, message: str, warn: Warn) -> None:
        if field not in self._warned:
            self._warned.add(field)
            if len(self._warned) <= MAX_WARNINGS:
                warn(f"{self.locate(field)}: {message}")
            elif len(self._warned) == MAX_WARNINGS + 1:
                warn(f"{self.path}: further warnings are left out")

    @contextmanager
    def locating(self) -> Iterator[None]:
        try:
            yield
        except json.JSONDecodeError as error:
            place = f"{self.path}:{self.line + error.lineno - 1}"
            rest = self.text[error.pos :].partition("\n")[0][:20]
            found = repr(rest) if rest else "nothing"
            raise ValueError(f"{place}: not JSON at column {error.colno}: {error.msg}, got {found}") from None
        except ValidationError as errors:
            first = errors.errors()[0]
            cause = first.get("ctx", {}).get("error")
            field = (*first["loc"], *getattr(cause, "path", ()))
            message = "missing" if first["type"] == "missing" else str(cause or _expected(first))
            raise ValueError(f"{self.locate(field)}: {message}") from None
        except FieldError as error:
            raise ValueError(f"{self.locate(error.path)}: {error}") from None
        except (RecursionError, MemoryError):
            raise ValueError(f"{self.path}:{self.line}: nested too deeply") from None
        except ValueError as error:  # a number too long for Python
            raise ValueError(f"{self.path}:{self.line}: {str(error).partition(';')[0]}") from None

    def locate(self, field: sol_format.Path) -> str:
        """`file:line: field`. A field that is missing takes its parent's line."""
        position, shown = _skip(self.text, 0), []
        for depth, key in enumerate(field, 1):
            members = dict(self._members(position))
            # Pydantic's paths also name the member of a union, which the file doesn't.
            if key in members or (self.text.startswith("{", position) and depth == len(field)):
                position = members.get(key, position)
                shown.append(f"[{key}]" if isinstance(key, int) else f".{json.dumps(key)[1:-1]}")
        name = "".join(shown).removeprefix(".") or ".".join(map(str, field))
        line = self.line + self.text.count("\n", 0, position)
        return f"{self.path}:{line}: {name}" if name else f"{self.path}:{line}"

    def _members(self, position: int) -> Iterator[tuple[str | int, int]]:
        """The keys or indices of the value that starts here, and where each member starts."""
        opening = self.text[position : position + 1]
        if opening not in ("{", "["):
            return
        position, index = _skip(self.text, position + 1), 0
        while self.text[position] not in "}]":
            key: str | int = index
            if opening == "{":
                key, end = _DECODER.raw_decode(self.text, position)
                position = _skip(self.text, end)
            yield key, position
            position, index = _skip(self.text, _DECODER.raw_decode(self.text, position)[1]), index + 1


def _skip(text: str, position: int) -> int:
    match = _PUNCTUATION.match(text, position)
    return match.end() if match else position


def _expected(error: Any) -> str:
    if error["type"] == "union_tag_not_found":
        return "its type is missing"
    if error["type"] == "union_tag_invalid":
        return f"expected a type among {error['ctx']['expected_tags']}, got {error['ctx']['tag'][:60]!r}"
    message = re.sub(r" or instance of \w+| to extract fields from", "", error["msg"])
    message = " ".join(message.replace("Input should be", "expected").split())[:300]
    if isinstance(error["input"], dict):
        return message
    return f"{message}, got {json.dumps(error['input'])[:60]}"


def _take_unknown_keys(value: Any, field: sol_format.Path) -> Iterator[tuple[sol_format.Path, list[str]]]:
    """Removes each unknown key, and yields its path with the keys that its object may have."""
    if isinstance(value, Model):
        known = list(type(value).model_fields)
        extra = value.model_extra or {}
        yield from (((*field, key), known) for key in extra)
        extra.clear()
        value = {key: getattr(value, key) for key in known}
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, member in members:
        yield from _take_unknown_keys(member, (*field, key))
