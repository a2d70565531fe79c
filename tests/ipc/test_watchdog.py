"""A hang is judged by CPU time and scheduler state, and not by elapsed time."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tvmbench.ipc import watchdog
from tvmbench.ipc.fork_server import ForkServer
from tvmbench.model.failures import Hang, WorkerFailure
from tvmbench.model.messages import Environment

TIMEOUT = 0.5
SERVED_MODULE = """
import os, subprocess, sys, threading, time
from tvmbench.ipc.server import report_progress

SPIN = "import time\\nwhile time.process_time() < {}: pass"

def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass

class Root:
    def spin(self, seconds):
        spin(seconds)

    def spin_in_threads(self, seconds):
        threads = [threading.Thread(target=spin, args=[seconds / 2]) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def spin_in_child(self, seconds):
        with subprocess.Popen([sys.executable, "-S", "-c", SPIN.format(seconds)]) as child:
            report_progress(child.pid)

    def spawn_children(self, _):
        while True:
            subprocess.run(["true"])

    def deadlock(self, _):
        lock = threading.Lock()
        with lock, lock:
            pass

    def poll_and_report(self, _):
        while True:
            time.sleep(0.005)
            report_progress(None)

ROOT = Root()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    (directory / "served.py").write_text(SERVED_MODULE)
    environment = Environment(sys.executable, (str(directory),))
    with ForkServer(environment, TIMEOUT, "os", "served") as started:
        yield started


@pytest.fixture
def process(server):
    with server._root.copy(TIMEOUT) as child:
        yield child


@pytest.mark.parametrize(
    "method", ["spin", "spin_in_threads", "spawn_children", "deadlock", "poll_and_report"]
)
def test_endless_call_is_a_hang(process, method):
    with pytest.raises(Hang, match=r"did not finish in 0\.5 s"):
        getattr(process.call, method)(1e9)


def test_spinning_child_is_a_hang_and_is_killed(process):
    children = []
    served = process.call_with_progress(lambda pid: children.append(psutil.Process(pid)))
    with pytest.raises(Hang, match="did not finish"):
        served.spin_in_child(1e9)
    _, remaining = psutil.wait_procs(children, timeout=0.5)
    assert [child.status() for child in remaining] in ([], [psutil.STATUS_ZOMBIE])


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
@pytest.mark.parametrize("method", ["spin", "spin_in_threads", "spin_in_child"])
def test_starved_call_does_not_time_out(server, process, method):
    """At niceness 19 the worker gets under 2% of a CPU that a competitor wants."""
    cpus = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(process.pid, cpus)
    os.setpriority(os.PRIO_PROCESS, process.pid, 19)
    # Linux may schedule each session as a group, so the competitor is a sibling of the worker.
    with server._root.copy(60) as competitor:
        os.sched_setaffinity(competitor.pid, cpus)
        competitor_call = threading.Thread(target=competitor.call.spin, args=[3 * TIMEOUT])
        competitor_call.start()
        start_time = time.monotonic()
        getattr(process.call, method)(0.1)
        assert time.monotonic() - start_time > TIMEOUT, "the worker was not starved"
        competitor_call.join()


def test_paused_call_does_not_time_out(process):
    process.pause()
    threading.Timer(2 * TIMEOUT, process.resume).start()
    assert process.call.spin(0.01) is None


def test_permanently_paused_call_is_harness_error(process, monkeypatch):
    monkeypatch.setattr(watchdog, "_STALL_TIMEOUT_FACTOR", 1)
    monkeypatch.setattr(watchdog, "_MIN_STALL_SECONDS", 0)
    process.pause()
    with pytest.raises(WorkerFailure, match="was suspended") as raised:
        process.call.spin(0.01)
    assert not raised.value.by_tvm


def test_endless_script_times_out(server, tmp_path):
    (script := tmp_path / "endless.py").write_text("while True: pass")
    with pytest.raises(subprocess.TimeoutExpired):
        server.run_script(script)


@pytest.mark.skipif(not shutil.which("ps"), reason="ps is not on PATH")
def test_ps_distinguishes_running_sleeping_and_stopped(process):
    """`ps` supplies the states on macOS."""

    def wait_for_state(target, state):
        deadline = time.monotonic() + 30
        while (states := watchdog._list_process_states([target])) != [state]:
            assert time.monotonic() < deadline, states

    target = psutil.Process(process.pid)
    wait_for_state(target, psutil.STATUS_SLEEPING)
    target.send_signal(signal.SIGSTOP)
    wait_for_state(target, psutil.STATUS_STOPPED)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            wait_for_state(psutil.Process(spinner.pid), psutil.STATUS_RUNNING)
        finally:
            spinner.kill()
