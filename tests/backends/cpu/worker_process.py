"""Prints digests of every op's result here, then in a worker that was started in the given way."""

import hashlib
import multiprocessing
import pickle
import sys

import torch
from torch.utils._pytree import tree_leaves

from backends.cpu.workloads import OPS


def digest(result):
    data = b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in tree_leaves(result))
    return hashlib.sha256(data).hexdigest()


def run_all(pickled_calls):
    torch.set_num_threads(2)
    return " ".join(digest(call.run()) for call in pickle.loads(pickled_calls))


def main(start):
    torch.set_num_threads(2)
    calls = pickle.dumps([build() for build in OPS.values()])
    if start == "fork-then-import":
        torch.ones(1 << 20).exp()  # starts PyTorch's threads, which the worker will lack
        assert "ridgeline.backends.cpu.jit.threads" not in sys.modules
    else:
        run_all(calls)
    with multiprocessing.get_context(start.partition("-")[0]).Pool(1) as pool:
        in_worker = pool.apply_async(run_all, [calls]).get(timeout=300)
    print(run_all(calls), in_worker, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
