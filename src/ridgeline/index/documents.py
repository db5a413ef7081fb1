"""Turns text into JSON values, within limits."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from .validation import plain_number

MAX_DOCUMENT_CHARS = 64 * 2**20
MAX_YAML_CHARS = 4 * 2**20
MAX_YAML_VALUES = 1_000_000  # with aliases expanded
MAX_DEPTH = 32

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_VISIBLE = re.compile(r"[^\s\ufeff]")  # each of the files that `cat` joined may have a byte-order mark


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where a `ValueError` arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}" if place else str(error)) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {key!r:.80}")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_float=lambda text: plain_number(float(text)))


def json_value(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. In a very long text it must be one line."""
    source, offset = text, 0
    if len(text) > MAX_DOCUMENT_CHARS:
        stop = text.find("\n", start)
        stop = len(text) if stop < 0 else stop
        if stop - start > MAX_DOCUMENT_CHARS:
            raise ValueError("a JSON document may be at most 64 MiB")
        source, offset = text[start:stop], start
    try:
        value, end = _DECODER.raw_decode(source, start - offset)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if source is text:
            raise
        raise ValueError(f"a file of over 64 MiB must have a JSON document a line ({error.msg})") from None
    end += offset
    if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH:
        list(_levels(value))  # raises if there are too many
    return value, end


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """One document, or many as in JSON Lines, each with the line that it starts on."""
    line, counted, end = 1, 0, 0
    while match := _VISIBLE.search(text, end):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        try:
            value, end = json_value(text, counted)
        except json.JSONDecodeError:
            raise
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        yield line, value


def yaml_values(text: str) -> list[Any]:
    from ruamel.yaml import YAML, YAMLError
    from ruamel.yaml.composer import MaxDepthExceededError
    from ruamel.yaml.constructor import SafeConstructor

    class Constructor(SafeConstructor):
        def flatten_mapping(self, node: Any) -> None:
            """Merge keys are YAML 1.1's. They copy as they load, before any limit could apply."""
            if any(key.tag.endswith(":merge") for key, _ in node.value):
                raise ValueError(f"line {node.start_mark.line + 1}: YAML 1.2 has no merge key (<<)")

    # A time is hashed as it is spelt, and YAML 1.2 has no time type anyway.
    Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
    Constructor.add_constructor(
        "tag:yaml.org,2002:float", lambda self, node: plain_number(self.construct_yaml_float(node))
    )
    if len(text) > MAX_YAML_CHARS:
        raise ValueError("not JSON, and YAML may be at most 4 MiB")
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = Constructor, MAX_DEPTH + 1
    try:
        values = [value for value in yaml.load_all(text.replace("\n\ufeff", "\n")) if value is not None]
    except MaxDepthExceededError:
        raise ValueError(_TOO_DEEP) from None
    # The parser lets Python's own errors through on mistagged values and unknown versions.
    except (YAMLError, AssertionError, LookupError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error)
        place = f"line {mark.line + 1}: " if mark else ""
        raise ValueError(f"{place}not valid YAML: {' '.join(problem.split()):.200}") from None
    _check_aliases(values)
    return values


def _levels(value: Any, most: int = MAX_DEPTH) -> Iterator[list[Any]]:
    """The containers at each depth. The next level is gathered only when it is asked for."""
    level = [value]
    for _ in range(most + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        yield containers
        level = [item for parent in containers for item in _members(parent)]
    raise ValueError(_TOO_DEEP)


def _members(container: Any) -> Iterable[Any]:
    return chain(container, container.values()) if isinstance(container, dict) else container


def _check_aliases(documents: list[Any]) -> None:
    values = characters = 0
    for containers in _levels(documents, MAX_DEPTH + 1):
        values += sum(map(len, containers))
        if values <= MAX_YAML_VALUES:
            members = chain.from_iterable(map(_members, containers))
            characters += sum(len(member) for member in members if isinstance(member, str | bytes | set))
        if values > MAX_YAML_VALUES or characters > MAX_DOCUMENT_CHARS:
            raise ValueError(f"more than {MAX_YAML_VALUES:,} values or 64 MiB once aliases are expanded")
