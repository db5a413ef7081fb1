"""Strict shapes for plain dicts, written the way the format describes them, with one-line errors."""

from collections.abc import Callable
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config

MAX_INTEGER = 2**53 - 1  # what JSON's numbers hold exactly

_WORDING = {"extra_forbidden": "unknown field", "missing": "missing", "dict_type": "should be a mapping"}


def mapping(fields: dict[str, Any], *, extra: Any = "forbid") -> Any:
    """A dict with these keys; one ending in `?` may be absent. Nothing is coerced and no default added."""
    types = {
        key.rstrip("?"): NotRequired[kind] if key.endswith("?") else kind for key, kind in fields.items()
    }
    config = ConfigDict(strict=True, extra=extra, allow_inf_nan=False)
    return with_config(config)(TypedDict("Mapping", types))  # type: ignore[operator]


def loose(fields: dict[str, Any]) -> Any:
    """A `mapping` whose other keys are dropped."""
    return mapping(fields, extra="ignore")


def limited(kind: Any, **limits: Any) -> Any:
    return Annotated[kind, Field(**limits)]


def then(kind: Any, function: Callable[[Any], Any]) -> Any:
    """`kind`, passed through a function that normalises it or raises `ValueError`."""
    return Annotated[kind, AfterValidator(function)]


def array(item: Any, **limits: Any) -> Any:
    return limited(list[item], **limits)


def table(key: Any, value: Any) -> Any:
    return dict[key, value]


def text(length: int | None = None, pattern: str | None = None) -> Any:
    return limited(str, min_length=0, max_length=length, pattern=pattern and f"^(?:{pattern})$")


def integer(minimum: int = -MAX_INTEGER) -> Any:
    return limited(int, ge=minimum, le=MAX_INTEGER)


def number(**limits: Any) -> Any:
    return then(limited(float, **limits), plain_number)


def plain_number(value: float) -> float:
    """JSON has one kind of number, so 21.0 is 21."""
    return int(value) if value.is_integer() and abs(value) <= MAX_INTEGER else value


class Shape:
    """Checks values against a type. The validator is built on first use, which keeps start-up short."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._adapter: TypeAdapter[Any] | None = None

    def __call__(self, value: Any) -> Any:
        self._adapter = self._adapter or TypeAdapter(self._kind)
        try:
            return self._adapter.validate_python(value)
        except ValidationError as errors:
            error = errors.errors()[0]
            message = _WORDING.get(error["type"], error["msg"].removeprefix("Value error, "))
            found = error["input"]
            if error["type"] not in ("extra_forbidden", "missing") and not isinstance(found, dict | list):
                message += f", got {'null' if found is None else repr(found)[:80]}"
            path = ".".join(str(part)[:80] for part in error["loc"])
            raise ValueError(f"{path}: {message}" if path else message) from None
