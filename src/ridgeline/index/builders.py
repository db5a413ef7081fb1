"""Builds the manifests that describe a run: what ran, how it was timed, and on what.

Imported traces, `ridgeline bench` and `ridgeline eval` all use these. Each returns the manifest's digest.
"""

from collections.abc import Iterable

from . import sol
from .bundle import Bundle
from .digests import Json


def add_implementation(
    bundle: Bundle,
    name: str,
    operation: str,
    callable: Json,
    *,
    architectures: Iterable[str] = (),
    dtypes: Iterable[str] = (),
    project: str | None = None,
    **known: Json,
) -> str:
    """`known` gives more of the spec, such as `projectRevision`, `source` and `licensing`."""
    spec = {
        "projectRevision": {},
        "operation": {"specDigest": operation},
        "callable": callable,
        "support": {
            "hardwareArchitectures": list(map(sol.token, architectures)),
            "dtypes": list(map(sol.dtype, dtypes)),
        },
        "licensing": {},
    }
    return bundle.new("ImplementationRevision", sol.metadata(name), spec | known, project=project)


def add_protocol(bundle: Bundle, harness: Json, measurement: Json, family: str, notes: str) -> str:
    spec = {
        "harness": harness,
        "measurement": measurement,
        "comparability": {"family": family, "notes": notes[:1000]},
    }
    return bundle.new("BenchmarkProtocol", sol.metadata(harness["name"]), spec)


def add_environment(
    bundle: Bundle, hardware: Json, versions: dict[str, str], system: str | None = None
) -> str:
    """`hardware` has at least a `product` and an `architecture`. `versions` is by library."""
    product = hardware["product"]
    spec = {
        "hardware": {
            "vendor": sol.vendor(product),
            **hardware,
            "architecture": sol.token(hardware["architecture"]),
        },
        "software": ({} if system is None else {"operatingSystem": system}) | sol.software(versions),
    }
    return bundle.new("ExecutionEnvironment", sol.metadata(product), spec)
