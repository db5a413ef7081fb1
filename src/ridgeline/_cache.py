"""The one folder that holds compiled code, tuning tables and evaluation journals."""

import os
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("RIDGELINE_CACHE"):
        return Path(chosen)
    home = os.path.expanduser("~")  # noqa: PTH111 - Path's version raises for a user with no home
    default = Path("/" if home == "~" else home, ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or default, "ridgeline")
