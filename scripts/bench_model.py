"""Time a whole model's `generate` with Ridgeline beside stock `sdpa`, for one prompt and a ragged batch.

The two models share their weights and take turns. A speed-up is the median of the rounds' ratios.
"""

import argparse
import contextlib
import copy
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from rich.console import Console
from rich.table import Table
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ridgeline.bench.contract import SHORT_NAMES
from ridgeline.measure.hardware import select_device
from ridgeline.transformers import accelerate, modules

DTYPES = {name: dtype for dtype, name in SHORT_NAMES.items()}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def shape(family: str, *sizes: int, **others: Any) -> dict[str, Any]:
    return {"model_type": family, **dict(zip(SIZES, sizes, strict=True)), **others}


RANDOM_MODELS = {
    "tiny": shape("llama", 128, 256, 2, 4, 2, vocab_size=256),
    "smollm2-135m": shape("llama", 576, 1536, 30, 9, 3, vocab_size=49152, tie_word_embeddings=True),
    "llama-8b": shape("llama", 4096, 14336, 32, 32, 8, vocab_size=128256),
    # DeepSeek-V3's latent attention and router, in a model small enough for a CPU.
    "deepseek-small": shape(
        "deepseek_v3", 1024, 2048, 4, 16, 16, vocab_size=8192, q_lora_rank=384, moe_intermediate_size=64
    ),
}


class Clock:
    """A streamer that notes when the prompt and each new token reach the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or folder")
    source.add_argument("--random", choices=RANDOM_MODELS, help="random weights instead, with no download")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; a GPU if there is one")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of the weights")
    parser.add_argument("--batch", type=positive, nargs="+", default=[1, 16], help="prompts per batch")
    parser.add_argument("--prompt-tokens", type=positive, default=512, help="the longest prompt")
    parser.add_argument(
        "--padding-side", choices=("left", "right"), default="left", help="of shorter prompts"
    )
    parser.add_argument(
        "--new-tokens", type=positive, default=16, help="decoding steps after the first token"
    )
    parser.add_argument("--rounds", type=positive, default=5, help="timed runs of each model")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def load(options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    settings = {"dtype": DTYPES[options.dtype], "attn_implementation": "sdpa"}
    if options.random:
        config = transformers.AutoConfig.for_model(**RANDOM_MODELS[options.random])
        with device:
            stock = transformers.AutoModelForCausalLM.from_config(config, **settings).eval()
    else:
        stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, **settings).to(device)
    stock.generation_config = transformers.GenerationConfig(pad_token_id=0)  # greedy, with no early end
    ours = copy.deepcopy(stock, memo={id(weight): weight for weight in stock.parameters()})
    print(accelerate(ours))
    return {"sdpa": stock, "ridgeline": ours}


def make_prompts(model: Any, batch: int, options: argparse.Namespace) -> dict[str, torch.Tensor]:
    """Random tokens. Lengths fall evenly from the longest to an eighth of it."""
    longest = options.prompt_tokens
    lengths = torch.linspace(longest, longest / 8, batch).ceil()[torch.randperm(batch)]
    mask = (torch.arange(longest) < lengths[:, None]).long()
    mask = mask.flip(1) if options.padding_side == "left" else mask
    tokens = torch.randint_like(mask, 1, model.config.vocab_size) * mask
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device)}


def generate(model: Any, prompts: dict[str, torch.Tensor], steps: int) -> tuple[float, float, float]:
    """Returns the times of the start, the first token and the last."""
    clock, start = Clock(), time.perf_counter()
    model.generate(**prompts, max_new_tokens=1 + steps, streamer=clock)
    return start, clock.times[1], clock.times[-1]


@contextlib.contextmanager
def timing_replaced_parts(model: Any, ours: Any) -> Iterator[list[tuple[float, float]]]:
    """Notes the start and duration of each call to a part that `accelerate` replaces or puts in."""
    spans = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            wait()
            start = time.perf_counter()
            result = function(*args, **kwargs)
            wait()
            spans.append((start, time.perf_counter() - start))
            return result

        return wrapper

    wait = torch.get_device_module(model.device).synchronize
    targets: list[tuple[Any, str]] = [(modules.FusedProjections, "overlay"), (modules, "route_experts")]
    for layer, replacement in zip(model.modules(), ours.modules(), strict=True):
        if isinstance(replacement, modules.DeepseekV3Attention):
            targets += [] if model is ours else [(layer, "expand_kv")]  # ours is inside the attention
        elif isinstance(replacement, modules.Accelerated) and model is not ours:
            parts = ("gate",) if replacement.part == "router" else modules.PROJECTIONS
            targets += [(getattr(layer, part), "forward") for part in parts]
    with contextlib.ExitStack() as stack:
        for owner, name in targets:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        name = model.config._attn_implementation
        for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
            registry[name] = timed(registry[name])
            stack.callback(registry.__delitem__, name)
        yield spans


def measure(models: dict[str, Any], batch: int, options: argparse.Namespace) -> list[dict[str, Any]]:
    prompts = make_prompts(models["sdpa"], batch, options)
    seconds: dict[tuple[str, str], list[float]] = {(p, m): [] for p in ("prefill", "decode") for m in models}
    for model in models.values():
        generate(model, prompts, options.new_tokens)
    for turn in range(options.rounds):
        for name in sorted(models, reverse=turn % 2 == 1):
            start, first, last = generate(models[name], prompts, options.new_tokens)
            seconds["prefill", name].append(first - start)
            seconds["decode", name].append(last - first)

    # Timing the parts slows the whole, so it has a run of its own.
    parts = {}
    for name, model in models.items():
        with timing_replaced_parts(model, models["ridgeline"]) as spans:
            start, first, last = generate(model, prompts, options.new_tokens)
        for phase, begin, end in (("prefill", start, first), ("decode", first, last)):
            spent = sum(duration for at, duration in spans if begin <= at < end)
            parts[phase, name] = spent, spent / (end - begin)

    rows = []
    for phase in ("prefill", "decode"):
        ratios = [a / b for a, b in zip(seconds[phase, "sdpa"], seconds[phase, "ridgeline"], strict=True)]
        medians = {name: statistics.median(seconds[phase, name]) for name in models}
        rows.append(
            {
                "batch": batch,
                "figure": "first token, ms" if phase == "prefill" else "tokens/s",
                **{
                    n: 1e3 * s if phase == "prefill" else batch * options.new_tokens / s
                    for n, s in medians.items()
                },
                "speedup": statistics.median(ratios),
                "speedup_range": [min(ratios), max(ratios)],
                "parts_speedup": parts[phase, "sdpa"][0] / parts[phase, "ridgeline"][0],
                "parts_share": {name: parts[phase, name][1] for name in models},
            }
        )
    return rows


def show(title: str, rows: list[dict[str, Any]]) -> None:
    headings = ("Batch", "Figure", "sdpa", "Ridgeline", "Speed-up (range)", "Replaced parts", "Their share")
    table = Table(*headings, title=title, box=None)
    for row in rows:
        table.add_row(
            str(row["batch"]),
            row["figure"],
            f"{row['sdpa']:.1f}",
            f"{row['ridgeline']:.1f}",
            "{:.2f}× ({:.2f}–{:.2f})".format(row["speedup"], *row["speedup_range"]),
            f"{row['parts_speedup']:.2f}×",
            "{sdpa:.0%} → {ridgeline:.0%}".format(**row["parts_share"]),
        )
    Console(width=110, markup=False).print(table)


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    device = select_device(options.device)
    models = load(options, device)
    setting = {
        "model": f"{options.random} (random weights)" if options.random else options.model,
        "dtype": options.dtype,
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU, {torch.get_num_threads()} threads",
        "prompts": f"up to {options.prompt_tokens} tokens",
        "software": f"PyTorch {torch.__version__}, Transformers {transformers.__version__}",
    }
    rows = []
    try:
        for batch in options.batch:
            rows += measure(models, batch, options)
    finally:
        if rows:  # what was finished outlives Ctrl-C or a batch that is too large
            show("; ".join(setting.values()), rows)
            if options.json:
                options.json.write_text(json.dumps(setting | {"rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {str(error).splitlines()[0]}") from None
