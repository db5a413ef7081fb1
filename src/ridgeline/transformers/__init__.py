"""Runs Hugging Face models on the ops. Importing this registers `attn_implementation="ridgeline"`."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "ridgeline.transformers needs the `transformers` extra: pip install '.[transformers]' in Ridgeline's "
        "checkout, or pip install transformers",
        name="transformers",
    )

from transformers import AttentionInterface, AttentionMaskInterface

from .attention_function import NAME, attend
from .configs import import_on_unpickling
from .masks import make_mask
from .report import Entry, Report
from .switch import accelerate

__all__ = ["Entry", "Report", "accelerate"]

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
import_on_unpickling()
