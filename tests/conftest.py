"""Chooses the back ends under test: a test that takes the `backend` fixture runs once on each."""

import contextlib
import importlib.util
import os
import signal
from pathlib import Path

# Set before NumPy and PyTorch start their thread pools: parallel workers must not spin on each other's cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import pytest
import torch

from support.backends import BACKENDS, interpreted_as, poisoned_allocations

COMPILE_TESTS = Path(__file__).resolve().parent / "backends/gpu/compile"
SELECTED = pytest.StashKey[list[str]]()

# A shell's background job ignores these, and so would the processes that tests send them to.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

hypothesis.settings.register_profile(
    "quick",
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    # Shrinking would spend minutes compiling or interpreting kernels.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "thorough",
    hypothesis.settings.get_profile("quick"),
    max_examples=200,
    derandomize=False,
    phases=list(hypothesis.Phase),
)
# On a GPU nearly every example compiles a new kernel.
hypothesis.settings.register_profile("gpu", hypothesis.settings.get_profile("quick"), max_examples=3)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(BACKENDS),
        help="where to run the ops; may be repeated (default: cpu, and cuda or else interpreter)",
    )


def _default_backends(config):
    if torch.cuda.is_available():
        return ["cpu", "cuda"]
    paths = (Path(config.invocation_params.dir, arg).resolve() for arg in config.args)
    compiling = any(path.is_relative_to(COMPILE_TESTS) for path in paths)
    return ["cpu"] if compiling or not importlib.util.find_spec("triton") else ["cpu", "interpreter"]


def pytest_configure(config):
    selected = config.stash[SELECTED] = config.getoption("backend") or _default_backends(config)
    if "cuda" in selected and "interpreter" in selected:
        raise pytest.UsageError("Triton either compiles or interprets: run cuda and interpreter separately")
    if "cuda" in selected and not torch.cuda.is_available():
        raise pytest.UsageError("--backend cuda needs a GPU, and PyTorch finds none")
    if "interpreter" in selected:
        if not importlib.util.find_spec("triton"):
            raise pytest.UsageError("--backend interpreter needs Triton, which is not installed")
        os.environ["TRITON_INTERPRET"] = "1"
    if not config.getoption("--hypothesis-profile"):
        hypothesis.settings.load_profile("gpu" if selected == ["cuda"] else "quick")


def pytest_report_header(config):
    return f"back ends: {', '.join(config.stash[SELECTED])}; torch {torch.__version__}"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.stash[SELECTED], indirect=True)


def pytest_collection_modifyitems(config, items):
    def applies(item):
        marker = item.get_closest_marker("backends")
        return marker is None or item.callspec.params["backend"] in marker.args

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(autouse=True)
def _own_index(tmp_path, monkeypatch):
    """No test records a run in the user's index."""
    monkeypatch.setenv("RIDGELINE_DB", str(tmp_path / "index.sqlite"))


@pytest.fixture
def interpreter(request):
    """Triton's interpreter with its guards, and an order of programs that depends on the test alone."""
    from support import interpreter

    interpreter.install()
    interpreter.launch.program_order.seed(request.node.name)


@pytest.fixture
def backend(request):
    """Route the ops to one back end, with seeded random numbers and poisoned `torch.empty`."""
    interpreting = request.param == "interpreter"
    if interpreting:
        request.getfixturevalue("interpreter")
    torch.manual_seed(0)
    with poisoned_allocations(), interpreted_as() if interpreting else contextlib.nullcontext():
        yield BACKENDS[request.param]
    if request.param == "cuda":
        _leave_a_broken_gpu_context()


def _leave_a_broken_gpu_context():
    """After an illegal access every CUDA call fails, so a parallel worker exits and is replaced."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise
