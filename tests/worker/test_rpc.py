"""Tests of `--rpc`, with TVM's tracker and servers running on the loopback interface."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
from support import make_case_toml, run_tvmbench

pytestmark = pytest.mark.xdist_group("rpc")
TRACKER = "from tvm.rpc.tracker import Tracker; server = Tracker('127.0.0.1', 19190, 19290)"
# With the fork start method, a server does not import TVM again for each session.
SERVER = """
def prepare():
    import multiprocessing
    multiprocessing.set_start_method("fork")
    {before}
from tvm.rpc import Server
server = Server("127.0.0.1", 19300, 19400, server_init_callback=prepare, {options})"""
SINGLE_VARIANT = "--fusion", "on", "--schedule", "stock", "--threads", "1"


@pytest.fixture
def start_servers():
    """A function that starts scripts in new process groups, and sets each process's `port`."""
    processes = []

    def start_processes(*scripts):
        started = [
            subprocess.Popen(
                [sys.executable, "-uc", f"{script}; print(server.port); input()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | {"TVM_NUM_THREADS": "2"},
                start_new_session=True,
            )
            for script in scripts
        ]
        processes.extend(started)
        for process in started:
            process.port = int(process.stdout.readline())
        return started

    yield start_processes
    for process in processes:
        kill_process_group(process)
        process.communicate()


def kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def load_results(file):
    return json.loads(file.read_text())["results"]


@pytest.mark.long
def test_tracker_run_continues_after_server_dies_in_session(start_servers, case_file, tmp_path):
    (tracker,) = start_servers(TRACKER)
    registration = f"tracker_addr=('127.0.0.1', {tracker.port}), key='pi'"
    servers = start_servers(*[SERVER.format(before="", options=registration)] * 2)
    names = [f"127.0.0.1:{server.port}" for server in servers]
    path = case_file(make_case_toml("nn.softmax(x)", "n, 512", "params = [{n=3}, {n=40}, {n=96}]"))
    options = path, "--rpc", f"127.0.0.1:{tracker.port}/pi", "--fusion", "on"

    # Both sides of a pair must run on the same server.
    process = run_tvmbench(
        "compare",
        *[sys.executable] * 2,
        *options,
        *SINGLE_VARIANT,
        "-k",
        "n=96",
        "--fail-on=checks",
        "--json",
        tmp_path / "c.json",
    )
    (change,) = json.loads((tmp_path / "c.json").read_text())["changes"]
    assert change["measures"]["time"]["pairs"], process.stdout + process.stderr

    def kill_server_during_session():
        loads = (line for line in servers[0].stderr if "load_module" in line)
        next(line for line in loads if (tmp_path / "armed").exists())
        kill_process_group(servers[0])

    watcher = threading.Thread(target=kill_server_during_session)
    watcher.start()
    threading.Timer(1, (tmp_path / "armed").touch).start()
    saved = tmp_path / "run.json"
    variants = "--schedule=stock", "--schedule=tuned", "--threads=1", "--threads=2"
    process = run_tvmbench("run", *options, *variants, "--json", saved, cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert not watcher.is_alive()
    assert {row["status"] for row in load_results(saved)} == {"pass"}
    assert {row["timed_on"] for row in load_results(saved)} == {names[1]}
    assert all(row["seconds"] > 0 and row["device"] in names for row in load_results(saved))

    other_device_file = tmp_path / "other_device.json"
    other_device_file.write_text(saved.read_text().replace(names[1], names[0]))
    assert (
        "not compared where the devices differ"
        in run_tvmbench("compare", saved, other_device_file).stdout
    )

    kill_process_group(servers[1])
    process = run_tvmbench("check", *options)
    assert (process.returncode, "no server with the key 'pi'" in process.stderr) == (3, True)


@pytest.mark.long
def test_single_server_detects_faults_and_rejects_foreign_target(
    start_servers, case_file, faulty_tvm, tmp_path
):
    (server,) = start_servers(SERVER.format(before="", options=""))
    options = "--rpc", f"127.0.0.1:{server.port}", *SINGLE_VARIANT, "--tvm", faulty_tvm
    faults = "one_wrong_element", "never_written", "reads_past_the_end"
    graphs = "nn.relu(abs(x))", "nn.relu(negative(abs(x)))", "nn.relu(x)"
    text = "".join(
        make_case_toml(graph, extra=f"passes = [\"Plant('{fault}')\"]", name=fault)
        for fault, graph in zip(faults, graphs, strict=True)
    )
    process = run_tvmbench(
        "check", case_file(text), *options, "--json", saved := tmp_path / "r.json"
    )
    assert [row["failed"] for row in load_results(saved)] == [["values"], ["values"], ["bounds"]]

    arm = '{"mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"}'
    valid_case = case_file(make_case_toml("nn.softmax(x)"))
    process = run_tvmbench("check", valid_case, *options, "--target-config", arm)
    assert (process.returncode, "not a verdict on TVM" in process.stdout) == (3, True)
    assert run_tvmbench("check", valid_case, *options).returncode == 0


def test_check_reports_refused_connection():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        process = run_tvmbench(
            "check", "-k", "masked", "--rpc", f"127.0.0.1:{unused.getsockname()[1]}/pi"
        )
    assert (process.returncode, process.stderr.startswith("no session on 127.0.0.1")) == (3, True)


OUT_OF_MEMORY_HOOK = """
    import tvm
    @tvm.register_global_func("vm.builtin.alloc_storage", override=True)
    def _(*arguments):
        raise RuntimeError("CUDA: out of memory")
"""


@pytest.mark.long
def test_device_out_of_memory_is_not_attributed_to_tvm(start_servers, case_file):
    (server,) = start_servers(SERVER.format(before=OUT_OF_MEMORY_HOOK, options=""))
    process = run_tvmbench(
        "check",
        case_file(make_case_toml("exp(x)")),
        *SINGLE_VARIANT,
        f"--rpc=127.0.0.1:{server.port}",
    )
    assert (process.returncode, "out of memory" in process.stdout) == (3, True), process.stdout
    assert "this is not a verdict on TVM" in process.stdout
