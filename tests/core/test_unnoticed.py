"""What a job could notice of the recorder: its imports, its files, and exceptions that go astray."""

import functools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import toys
from watched import KILL, assert_fault, assert_healthy, unwatched, watch

from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.record import threads


def test_python_that_is_no_rank_imports_nothing_but_built_in_modules(tmp_path):
    command = [sys.executable, "-c", "import sys; print(*sys.modules.keys() - sys.builtin_module_names)"]
    added = {*watch(tmp_path, command).out.split()} - {*unwatched(tmp_path, command).out.split()}
    assert added <= {"sitecustomize", "_rankwatch_startup"}


@pytest.mark.parametrize("rank", [{}, {"RANK": "0", "WORLD_SIZE": "1"}], ids=["attached late", "attached at once"])
def test_scripts_own_modules_and_the_standard_ones_never_hide_each_other(tmp_path, rank):
    for name in ("tokenize", "json", "inspect"):
        (tmp_path / f"{name}.py").write_text("print(__name__)")
    script = "import json, toy\ntoy.init()\nimport tokenize, json\ntoy.collective('barrier')"
    (tmp_path / "job.py").write_text(script)
    (tmp_path / "toy.py").write_text("rank, size = 0, 1\ndef init(): pass\ndef collective(op): pass")
    run = watch(tmp_path, [sys.executable, "job.py"], env=toys.env(**rank))
    assert_healthy(run)
    assert run.out.split() == ["json", "tokenize"]


def test_framework_may_be_imported_lazily_and_beside_a_finder_that_asks_all_others(tmp_path):
    script = """if True:
        import importlib.util as util, sys
        class Asking:
            def find_spec(self, name, path, target=None):
                return next(filter(None, (one.find_spec(name, path) for one in sys.meta_path if one is not self)), None)
        sys.meta_path.insert(0, asking := Asking())
        spec = util.find_spec("toy")
        sys.meta_path.remove(asking)
        spec.loader = util.LazyLoader(spec.loader)
        toy = sys.modules["toy"] = util.module_from_spec(spec)
        spec.loader.exec_module(toy)
        toy.init()
    """
    assert_healthy(watch(tmp_path, [sys.executable, "-c", script], env=toys.env()))


def test_recorder_uses_no_function_that_the_job_has_patched_and_no_descriptor_that_it_has_closed(tmp_path):
    body = """
        import contextlib, faulthandler
        from unittest import mock
        toy._meet = lambda what: None
        with contextlib.ExitStack() as stack:
            names = ("builtins.open", "io.open", "os.open", "os.write", "os.close", "os.path.exists", "os.stat")
            mocks = [stack.enter_context(mock.patch(name)) for name in names]
            toy.collective("all_reduce")
            time.sleep(0.5)
        assert not any(one.called for one in mocks)
        os.closerange(3, 2000)
        mine = [os.open("mine", os.O_WRONLY | os.O_CREAT) for _ in range(1010)]
        time.sleep(0.5)
        faulthandler._sigsegv()  # !
    """
    python, *_, script = toys.job(tmp_path, body)
    run = watch(tmp_path, ["sh", "-c", f"ulimit -n 2000; {python} {script}"], env=toys.env())
    assert (tmp_path / "mine").read_text() == ""
    assert_fault(run, "died", [0])


def test_each_exception_of_a_signal_handler_reaches_the_job_and_recording_goes_on(tmp_path, each_recorder):
    body = """
        from rankwatch import Call
        from rankwatch.record.attach import recorder
        alone = recorder.declare("alone", [toy.rank])
        def observe(count):
            record = recorder.begin(alone, "toy", Call("all_reduce", "float32", count))
            return lambda _result, error: recorder.settle(record, error)
        call = recorder.around(observe)(lambda count: None)
        def expire(*_):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            raise TimeoutError
        for trial in range(300):
            signal.signal(signal.SIGALRM, expire)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0003)
                for count in range(100_000):
                    eval("\\n" * trial + "call(count)") if count < 3 else call(count)
                sys.exit("it was swallowed")
            except TimeoutError:
                pass
        if toy.rank == 1:
            toy.collective("barrier")  # !
        toy.collective("all_reduce")
    """
    assert_fault(watch(tmp_path, toys.job(tmp_path, body), *KILL, env=toys.env()), "skipped", [1])


class Handler:
    def __call__(self, number, frame):
        raise ValueError

    def restoring(self, *arguments):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise ValueError


def deleting(number, frame, error=ValueError):
    del number, frame
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise error


@pytest.mark.parametrize(
    "handler", [Handler(), Handler().restoring, deleting, functools.partial(deleting, error=OSError)]
)
def test_handler_of_any_form_is_told_from_an_ordinary_call(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        signal.raise_signal(signal.SIGUSR1)
    except (ValueError, OSError) as error:
        theirs = raised_by_signal_handler(error)
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(subprocess.CalledProcessError) as ordinary:
        subprocess.run(["false"], check=True)
    assert theirs and not raised_by_signal_handler(ordinary.value)


def free_threads():
    """As the monitor counts them, with this thread taken to be in a wait."""
    with ThreadPoolExecutor(1) as monitor:
        return monitor.submit(threads.free_threads, {threading.get_ident()}).result()


def test_process_pool_with_work_out_and_a_set_alarm_can_each_make_a_call():
    with ProcessPoolExecutor(1) as pool:
        pool.submit(int).result()
        time.sleep(0.1)
        idle = free_threads()
        pool.submit(time.sleep, 0.5)
        time.sleep(0.1)
        assert free_threads() == idle + 1
    idle, before = free_threads(), signal.signal(signal.SIGALRM, print)
    signal.alarm(100)
    armed = free_threads()
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)
    assert armed == idle + 1
