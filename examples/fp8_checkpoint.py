"""Project with block-FP8 weights straight from a safetensors file, as DeepSeek and Qwen store them."""

import argparse
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import ridgeline as rl

LAYER = "model.layers.0.self_attn"


def write_checkpoint(path, hidden=640, head_dim=128):
    """Each `weight` is e4m3, with a `weight_scale_inv` that multiplies each of its 128 x 128 blocks."""
    tensors = {f"{LAYER}.{name}_norm.weight": (torch.rand(head_dim) + 0.5).bfloat16() for name in "qk"}
    for name, heads in (("q", 4), ("k", 2), ("v", 2)):
        data = (100 * torch.randn(heads * head_dim, hidden)).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{LAYER}.{name}_proj.weight"] = data
        tensors[f"{LAYER}.{name}_proj.weight_scale_inv"] = 1e-3 * torch.rand(heads, hidden // 128)
    save_file(tensors, path)


def read_weight(file, name):
    # The scales are fp32 in DeepSeek's files. Some of Qwen's have 16-bit ones, which widen exactly.
    return rl.Fp8Weight(
        file.get_tensor(f"{name}.weight"), file.get_tensor(f"{name}.weight_scale_inv").float()
    )


def dequantize(weight):
    rows, columns = weight.data.shape
    return weight.data.float() * weight.scale.kron(torch.ones(128, 128))[:rows, :columns]


def main(path):
    with safe_open(path, "pt") as file:
        weights = [read_weight(file, f"{LAYER}.{name}_proj") for name in "qkv"]
        q_norm, k_norm = (file.get_tensor(f"{LAYER}.{name}_norm.weight") for name in "qk")
    x = torch.randn(50, weights[0].data.shape[1], dtype=q_norm.dtype)
    outputs = rl.fp8_qkv_projection(
        x, *weights, head_dim=len(q_norm), q_norm_weight=q_norm, k_norm_weight=k_norm
    )

    # What differs from fp32 is the rounding of x to FP8's three mantissa bits: under 3% on average.
    for name, out, weight, norm in zip("qkv", outputs, weights, (q_norm, k_norm, None), strict=True):
        exact = (x.float() @ dequantize(weight).T).view(out.shape)
        exact = exact if norm is None else torch.rms_norm(exact, norm.shape, norm.float(), 1e-6)
        error = (out - exact).norm() / exact.norm()
        assert error < 0.04, f"{name} is off by {error:.1%}"
        print(f"{name} {list(out.shape)} matches fp32 within {error:.1%}")


if __name__ == "__main__":
    torch.manual_seed(0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a Qwen3 FP8 shard with layer 0; by default one is made up")
    if file := parser.parse_args().file:
        try:
            main(file)
        except (OSError, SafetensorError, TypeError, ValueError) as error:
            raise SystemExit(f"error: {file}: {error}") from None
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(checkpoint := Path(folder, "model.safetensors"))
            main(checkpoint)
