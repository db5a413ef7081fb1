"""KernelIndex's identities: digests, the primary measurement and the comparison key."""

import hashlib
import json
import re
import uuid
from datetime import UTC, datetime
from typing import Any, NamedTuple

import rfc8785

API_VERSION = "kernelindex.dev/v1alpha1"

Json = dict[str, Any]

dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_sorted = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), sort_keys=True).encode
# A number that RFC 8785 spells otherwise than Python, or refuses: 1.0, 1e-07, or one that may be over 2**53.
_ODD_NUMBER = re.compile(r"[:,\[]-?(?:[0-9]{16}|[0-9]++(?:\.0\b|(?:\.[0-9]++)?e[+-]))")


def digest(value: Any) -> str:
    """Python's encoder is several times faster than rfc8785's, and serves wherever the two must agree."""
    try:
        text = _sorted(value)
    except TypeError as error:
        raise ValueError(f"not JSON: {error}") from None
    agree = text.isascii() and not _ODD_NUMBER.search(f",{text}")
    return "sha256:" + hashlib.sha256(text.encode() if agree else rfc8785.dumps(value)).hexdigest()


def manifest_digest(manifest: Json) -> str:
    """Of a manifest in normal form. Metadata is no part of its identity."""
    return digest({key: manifest[key] for key in ("apiVersion", "kind", "spec")})


class Primary(NamedTuple):
    metric: str
    value: float | None


def primary(spec: Json) -> Primary:
    """What a run is ranked by."""
    if timing := spec.get("timing"):
        statistic, latency = timing["primaryStatistic"], timing["latencyNs"]
        first, second = ("mean", "median") if statistic == "mean" else ("median", "mean")
        return Primary(f"latency:{statistic}:ns", latency.get(first, latency.get(second)))
    if measurements := spec.get("measurements"):
        return Primary("{metric}:{statistic}:{unit}".format_map(measurements[0]), measurements[0]["value"])
    return Primary("none", None)


def _conditions(spec: Json) -> Json:
    digests = {part: spec[f"{part}Digest"] for part in ("workload", "protocol", "environment")}
    return {**digests, "metric": primary(spec).metric}


def comparison_key(spec: Json, workload: Json) -> str:
    """For a run's and its workload's `spec`."""
    correctness = digest({"correctness": workload["correctness"]})
    return digest(
        {
            "v": 1,
            "operation": workload["operationSpecDigest"],
            "correctness": correctness,
            **_conditions(spec),
        }
    )


def group_id(spec: Json) -> str:
    """Groups runs exactly as the comparison key does, without needing the workload's manifest.

    The key's other two members come from that manifest, so its digest already settles them.
    """
    return hashlib.sha256(dumps(_conditions(spec)).encode()).hexdigest()[:32]


def row_id(identity: str, at: str = "1970-01-01T00:00Z") -> str:
    """A UUIDv7 that every index derives alike, so that ties fall the same way everywhere."""
    milliseconds = max(round(datetime.fromisoformat(at).timestamp() * 1000), 0)
    bits = milliseconds << 80 | int.from_bytes(hashlib.sha256(identity.encode()).digest()[:10])
    return str(uuid.UUID(int=bits & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62))


def timestamp(at: datetime | None = None) -> str:
    """A time (by default, now) as the format spells it."""
    moment = (at or datetime.now(UTC)).astimezone(UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
