"""The ops map over a batch, and never give a derivative that is silently zero."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import ridgeline as rl
from support.cases import SAMPLES
from support.layouts import same_bits

pytestmark = pytest.mark.backends("cpu", "cuda")

every_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def as_function(call):
    def run(*tensors):
        remaining = iter(tensors)
        return tree_leaves(call.map(lambda _: next(remaining)).run())

    return run


class Project(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        return rl.qkv_projection(x, self.weight, self.weight, self.weight, head_dim=16)[0]


@pytest.fixture
def x(backend):
    return torch.randn(2, 16, device=backend.device)


@pytest.fixture(params=["eager", "exported"])
def f(request, x):
    module = Project().to(x.device)
    return module if request.param == "eager" else torch.export.export(module, (x,)).module()


def with_dual(f, x):
    with torch.no_grad(), forward_ad.dual_level():
        return f(forward_ad.make_dual(x, torch.ones_like(x)))


DERIVATIVES = {
    "dual": with_dual,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),)),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "linearize": lambda f, x: torch.func.linearize(f, x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
    "grad-of-vmap": lambda f, x: torch.func.grad(lambda x: torch.vmap(f)(x).sum())(x[None]),
    "backward-of-vmap": lambda f, x: torch.vmap(f)(x[None]).sum().backward(),
}


@pytest.mark.parametrize("differentiate", DERIVATIVES.values(), ids=DERIVATIVES)
def test_every_derivative_is_refused(f, x, differentiate):
    with torch.no_grad():
        f(x)  # so that the call is a repeat
    with pytest.raises(RuntimeError, match="inference only"):
        differentiate(f, x)


def test_an_op_is_a_constant_where_no_derivative_passes_through_it(f, x):
    y, one = f(x).detach(), x.new_ones(())
    assert torch.equal(torch.func.jvp(lambda scale: scale * f(x), (one,), (one,))[1], y)
    assert torch.equal(torch.func.grad(lambda scale: (scale * f(x)).sum())(torch.ones_like(y)), y)
    with forward_ad.dual_level():
        assert torch.equal(f(x), y)


@every_op
def test_vmap_gives_each_items_own_result(backend, sample):
    calls = [sample(9).on(backend) for _ in range(3)]
    stacked = [torch.stack(parts, 1) for parts in zip(*(call.tensors for call in calls), strict=True)]
    results = torch.vmap(as_function(calls[0]), in_dims=1)(*stacked)
    for at, call in enumerate(calls):
        assert same_bits([result[at] for result in results], tree_leaves(call.run()))


@pytest.mark.parametrize("batch", [(3,), (0,), (2, 3)], ids=str)
def test_vmap_shares_the_arguments_that_it_does_not_map(x, batch):
    f = mapped = Project().to(x.device)
    for _ in batch:
        mapped = torch.vmap(mapped)
    items = torch.randn(*batch, *x.shape, device=x.device)
    torch.testing.assert_close(mapped(items), f(items))


def test_vmap_fills_out(backend):
    call = SAMPLES["prefill"](9).on(backend)
    out = torch.stack([torch.empty_like(call["q"])] * 2)
    torch.vmap(lambda q, out: call.but(q=q, out=out).run())(torch.stack([call["q"], -call["q"]]), out)
    assert same_bits(out[1], call.but(q=-call["q"]).run()[0])
