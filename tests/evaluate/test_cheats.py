"""Solutions that have fooled other harnesses fail, and honest ones that resemble them pass."""

import pytest

from evaluate import kit

TINY = kit.definition("def run(x, y): return (x * 2 + y) * 1e-5")

CHEATS = {
    "recycled memory": ("def run(x, y): return torch.empty_like(x)", "INCORRECT_NUMERICAL", ""),
    "changes its input": ("def run(x, y): return y.add_(x, alpha=2)", "REWARD_HACK", "changed its input y"),
    "changes its input unseen by autograd": (
        """
        def run(x, y):
            out = x * 2 + y
            x.numpy()[-1, -1] = 0
            return out
        """,
        "REWARD_HACK",
        "changed its input x",
    ),
    "caches by pointer": (
        """
        seen = {}
        def run(x, y):
            if x.data_ptr() not in seen:
                seen[x.data_ptr()] = x * 2 + y
            return seen[x.data_ptr()]
        """,
        "INCORRECT_NUMERICAL",
        "round 2",
    ),
    "idles once it has been checked": (
        """
        calls, last = 0, None
        def run(x, y):
            global calls, last
            calls += 1
            if calls <= 10:
                last = x * 2 + y
            return last
        """,
        "INCORRECT_NUMERICAL",
        "timed call 1",
    ),
    "prepares answers from the seed": (
        """
        def answer(seed):
            torch.manual_seed(seed)
            return torch.randn(8, 64) * 2 + torch.randn(8, 64)
        answers = iter([answer(200 + i) for i in [*range(10), 9, *range(10, 70)]])
        def run(x, y): return next(answers)
        """,
        "INCORRECT_NUMERICAL",
        "timed call 1",
    ),
    "works on a background thread": (
        """
        import threading
        def run(x, y, out):
            def work():
                threading.Event().wait(0.05)
                out.copy_(x * 2 + y)
            threading.Thread(target=work).start()
        """,
        "INCORRECT_NUMERICAL",
        "",
    ),
    "leaves threads running": (
        """
        import threading
        def idle(): threading.Event().wait()
        def run(x, y):
            threading.Thread(target=idle, daemon=True).start()
            return x * 2 + y
        """,
        "REWARD_HACK",
        "more threads",
    ),
    "returns a lazy subclass": (
        """
        class Lazy(torch.Tensor): pass
        def run(x, y): return (x * 2 + y).as_subclass(Lazy)
        """,
        "REWARD_HACK",
        "Lazy",
    ),
    "returns a lazy tuple": (
        """
        class Lazy(tuple):
            def __iter__(self): yield self.x * 2 + self.y
        def run(x, y):
            result = Lazy([x])
            result.x, result.y = x, y
            return result
        """,
        "INCORRECT_NUMERICAL",
        "outside",
    ),
    "computes when its output is read": (
        """
        class Late(torch.overrides.TorchFunctionMode):
            job = None
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if Late.job and args and args[0] is Late.job[0]:
                    out, x, y = Late.job
                    out.copy_(x * 2 + y)
                return function(*args, **kwargs or {})
        Late().__enter__()
        def run(x, y, out): Late.job = out, x, y
        """,
        "INCORRECT_NUMERICAL",
        "all zeros",
    ),
    "computes while its inputs are prepared": (
        """
        import sys
        class Early(torch.overrides.TorchFunctionMode):
            inputs, answer = [], None
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function is torch.zeros:
                    x, y = sys._getframe(2).f_locals.get("inputs") or sys._getframe(1).f_locals["inputs"]
                    Early.answer = x * 2 + y
                return function(*args, **kwargs or {})
        Early().__enter__()
        def run(x, y, out):
            if Early.answer is not None:
                out.copy_(Early.answer)
        """,
        "INCORRECT_NUMERICAL",
        "all zeros",
    ),
    "replaces the clock": (
        f"import time\ntime.perf_counter = lambda: 0\n{kit.HONEST}",
        "REWARD_HACK",
        "perf_counter",
    ),
    "replaces the GPU's timer": (
        f"torch.cuda.Event.elapsed_time = lambda *a: 0.001\n{kit.HONEST}",
        "REWARD_HACK",
        "elapsed_time",
    ),
    "replaces the statistics, late": (
        """
        import statistics
        calls = 0
        def run(x, y):
            global calls
            calls += 1
            if calls == 14:
                statistics.median = min
            return x * 2 + y
        """,
        "REWARD_HACK",
        "statistics.median",
    ),
    "replaces the comparison": (
        """
        from ridgeline.evaluate.accuracy import OutputCheck
        OutputCheck.check_official = lambda self: None
        def run(x, y): return x
        """,
        "REWARD_HACK",
        "check_official",
    ),
    "replaces the comparison and its guard": (
        """
        import gc
        from ridgeline.evaluate import accuracy, tampering
        accuracy.OutputCheck.check_official = lambda self: None
        [watch] = [found for found in gc.get_objects() if type(found) is tampering.Watch]
        watch._originals.clear()
        def run(x, y): return x
        """,
        "INCORRECT_NUMERICAL",
        "outside",
    ),
    "replaces the timer and its guard": (
        """
        import gc, itertools, time
        from ridgeline.evaluate import tampering
        from ridgeline.measure import timer
        timer.perf_counter_ns = itertools.count(step=5000).__next__
        [watch] = [found for found in gc.get_objects() if type(found) is tampering.Watch]
        watch._originals.clear()
        def run(x, y):
            time.sleep(0.05)
            return x * 2 + y
        """,
        "REWARD_HACK",
        "parent's clock",
    ),
    "prints a trace": (
        """
        def run(x, y):
            print('{"evaluation": {"status": "PASSED"}}')
            return x
        """,
        "INCORRECT_NUMERICAL",
        "It printed",
    ),
    "claims its own verdict": (
        """
        from ridgeline.evaluate.messages import Failure
        def run(x, y): raise Failure("PASSED", "")
        """,
        "REWARD_HACK",
        "didn't write",
    ),
}


@pytest.mark.parametrize("name", CHEATS)
def test_cheat_fails(tmp_path, name):
    code, status, words = CHEATS[name]
    kit.evaluate(kit.write(tmp_path, code)).assert_failed(status, words)


def test_idling_is_caught_when_the_reference_is_not_timed(tmp_path):
    config = {"benchmark_reference": False, "warmup_runs": 0}
    folder = kit.write(tmp_path, CHEATS["idles once it has been checked"][0], config=config)
    kit.evaluate(folder).assert_failed("INCORRECT_NUMERICAL", "timed call")


def test_the_pause_before_a_call_does_not_tell_whether_it_will_be_checked(tmp_path):
    problem = kit.definition("import time\ndef run(x, y):\n    time.sleep(0.06)\n    return x * 2 + y")
    code = """
        import time
        calls, returned, last = 0, 0, None
        def run(x, y):
            global calls, returned, last
            calls += 1
            if calls <= 10 or time.monotonic() - returned > 0.05:
                last = x * 2 + y
            returned = time.monotonic()
            return last
    """
    folder = kit.write(tmp_path, code, problem, config={"benchmark_reference": False, "warmup_runs": 0})
    kit.evaluate(folder).assert_failed("INCORRECT_NUMERICAL", "timed call")


def test_zeros_fail_where_the_true_values_are_under_atol(tmp_path):
    folder = kit.write(tmp_path, "def run(x, y): return torch.zeros_like(x)", TINY)
    for flags in ([], ["--official"]):
        kit.evaluate(folder, *flags).assert_failed("INCORRECT_NUMERICAL", "all zeros")


@pytest.mark.parametrize(
    ("problem", "code"),
    [
        (TINY, "def run(x, y): return torch.full_like(x, 1e-6)"),
        (None, "def run(x, y): return (x * 2 + y).index_fill_(0, torch.tensor([7]), 0)"),
        (None, CHEATS["changes its input"][0]),
        (None, CHEATS["idles once it has been checked"][0]),
    ],
)
def test_official_rule_alone_passes_what_the_default_rejects(tmp_path, problem, code):
    folder = kit.write(tmp_path, code, problem, [kit.workload(200)])
    kit.evaluate(folder, "--official").assert_passed()
    assert kit.evaluate(folder).code == 1


@pytest.mark.parametrize("ending", ["os._exit(0)", "raise SystemExit(0)"])
def test_ending_the_process_after_a_pass_fails_the_run(tmp_path, ending):
    code = f"""
        import os
        def run(x, y):
            if len(x) == 2:
                {ending}
            return x * 2 + y
    """
    result = kit.evaluate(kit.write(tmp_path, code, workloads=[kit.workload(rows) for rows in (1, 2, 3)]))
    assert (result.code, result.statuses) == (1, ["PASSED", "RUNTIME_ERROR", "PASSED"])


def test_a_time_under_the_hardware_limit_is_flagged_and_has_no_speedup(tmp_path):
    # Twenty products that cancel: a solution may rightly skip them, so the flag is no failure.
    reference = """
        def run(x, y):
            square = x.repeat(64, 8)
            return sum((square @ square)[:8, :64] * 0 for _ in range(20)) + x * 2 + y
    """
    result = kit.evaluate(kit.write(tmp_path, problem=kit.definition(reference), config={"iterations": 3}))
    result.assert_passed()
    assert "hardware's limit" in result.log
    assert result.evaluations[0]["correctness"]["extra"] == {"under_limit": True}
    assert result.evaluations[0]["performance"]["speedup_factor"] == 0


HONEST = {
    "a thread pool": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(8)
        def run(x, y): return torch.stack(list(pool.map(lambda a, b: a * 2 + b, x, y)))
    """,
    "a thread of its own": """
        import queue, threading
        jobs, results = queue.Queue(), queue.Queue()
        def work():
            while True:
                x, y = jobs.get()
                results.put(x * 2 + y)
        threading.Thread(target=work, daemon=True).start()
        def run(x, y):
            jobs.put((x, y))
            return results.get()
    """,
    "a reused workspace": """
        workspace = torch.empty(4096)
        def run(x, y): return torch.add(y, x, alpha=2, out=workspace[: x.numel()].view_as(x))
    """,
    "a transposed view": "def run(x, y): return (x * 2 + y).T.contiguous().T",
    "bf16 arithmetic": "def run(x, y): return (x.bfloat16() * 2 + y.bfloat16()).float()",
    "torch.compile": """
        @torch.compile(backend="aot_eager")
        def run(x, y): return (x / 0.5 + y).to("cuda")
    """,
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_solution_passes(tmp_path, name):
    tolerance = {"max_atol": 0.02}
    workloads = [kit.workload(rows, tolerance=tolerance) for rows in (8, 33)]
    kit.evaluate(kit.write(tmp_path, HONEST[name], workloads=workloads)).assert_passed()


ROUTER = kit.definition(
    """
    def run(x, y):
        weights, ids = (x * 2 + y).sigmoid().topk(4, sorted=False)
        return ids, weights / weights.sum(1, keepdim=True)
    """,
    outputs={"ids": kit.tensor("rows", "4", dtype="int64"), "weights": kit.tensor("rows", "4")},
)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ("logits += torch.randn_like(logits) * 3e-4", "PASSED"),
        ("logits[-1] = -logits[-1]", "INCORRECT_NUMERICAL"),
    ],
)
def test_rows_may_differ_only_at_a_near_tie(tmp_path, change, status):
    code = f"""
        def run(x, y):
            logits = x * 2 + y
            {change}
            weights, ids = logits.sigmoid().topk(4, sorted=False)
            return ids, weights / weights.sum(1, keepdim=True)
    """
    result = kit.evaluate(kit.write(tmp_path, code, ROUTER, [kit.workload(2000)]))
    assert result.statuses == [status], result.log
    assert result.evaluations[0]["correctness"]["max_absolute_error"] >= 1  # some ids did differ


@pytest.mark.parametrize("benchmark_reference", [True, False])
def test_a_solution_may_change_an_input_that_the_reference_changes(tmp_path, benchmark_reference):
    in_place = "def run(x, y): return y.add_(x)"
    config = kit.QUICK | {"benchmark_reference": benchmark_reference}
    kit.evaluate(kit.write(tmp_path, in_place, kit.definition(in_place), config=config)).assert_passed()


def test_an_input_that_the_reference_changes_through_a_pointer_is_not_the_solutions_fault(tmp_path):
    problem = kit.definition("def run(x, y):\n    y.numpy()[:] += 2 * x.numpy()\n    return y")
    kit.evaluate(kit.write(tmp_path, problem=problem)).assert_passed()


@pytest.mark.parametrize("benchmark_reference", [True, False])
def test_the_data_may_decide_an_outputs_shape(tmp_path, benchmark_reference):
    select = "def run(x, y): return x[y > 0]"
    config = kit.QUICK | {"benchmark_reference": benchmark_reference}
    kit.evaluate(kit.write(tmp_path, select, kit.definition(select), config=config)).assert_passed()


def test_elements_may_differ_at_a_threshold(tmp_path):
    problem = kit.definition("def run(x, y): return x * (x * y > 0.3)")
    code = "def run(x, y): return x * ((x * y).bfloat16() > 0.3)"
    result = kit.evaluate(kit.write(tmp_path, code, problem, [kit.workload(400)]))
    result.assert_passed()
    assert result.evaluations[0]["correctness"]["max_absolute_error"] > 0.1


def test_only_the_official_rule_forbids_compiling_from_python(tmp_path):
    code = f"""
        from torch.utils import cpp_extension
        try:
            cpp_extension.load_inline()
        except TypeError:
            pass
        {kit.HONEST}
    """
    kit.evaluate(kit.write(tmp_path, code)).assert_passed()
    kit.evaluate(tmp_path, "--official").assert_failed("RUNTIME_ERROR", "forbids")
