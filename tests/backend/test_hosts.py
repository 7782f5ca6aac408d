"""Multi-host sweeps: real processes that connect over loopback, and SLURM's variables."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS, format_flags

import pcmeta
from pcmeta.backend import hosts
from pcmeta.backend.coordinator import select_bind_address
from pcmeta.backend.slurm import get_coordinator, select_local_gpus

OPTIONS = TINY_SETTINGS | {"tasks": "tiger:horizon=4", "agents": "rl2", "seeds": 3, "steps": 64_000}
# Only the primary process fills JAX's cache, so the other compiles this each time that it starts.
OPTIONS |= {"segment": 4, "cell": "rnn"}
# The command line with short rounds, a checkpoint after each, and a short heartbeat timeout.
SAVE_EVERY_ROUND = """
from pcmeta import cli
from pcmeta.backend import hosts

def initialize_and_patch(*args, initialize=hosts.initialize_distributed, **kwargs):
    initialize(*args, **kwargs)
    from pcmeta.runner import rounds  # this import starts JAX, so it must come second
    rounds.SAVE_INTERVAL_SECONDS, rounds.ROUND_SECONDS = 0, 0.2

hosts.initialize_distributed, hosts.HEARTBEAT_TIMEOUT_SECONDS = initialize_and_patch, 6
cli.main()
"""
# The primary process checks, as it prints the results, that no shutdown timeout is running.
ASSERT_DISCONNECTED = """
import jax, pcmeta.cli, pcmeta.cli.sweep as sweep

def check_and_print(*args, print_dataframe=sweep.print_dataframe):
    assert not jax.distributed.is_initialized()
    print_dataframe(*args)

sweep.print_dataframe = check_and_print
pcmeta.cli.main()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def start_sweep():
    """Yield a function that starts a sweep in two processes, connected by flags or by SLURM."""
    started = []

    def start_processes(out, use_slurm=False, save_every_round=False, second_options=()):
        port = find_free_port()
        for index in range(2):
            options = OPTIONS | {"out": out} | dict(second_options if index else ())
            env = dict(os.environ)
            env["JAX_NUM_CPU_DEVICES"] = str(1 + index)  # unequal, as the hosts' GPUs may be
            if use_slurm:
                env |= {
                    "SLURM_JOB_ID": "1",
                    "SLURM_STEP_NUM_TASKS": "2",
                    "SLURM_STEP_NODELIST": "127.0.0.1",
                }
                env |= {"SLURM_PROCID": str(index), "SLURM_LOCALID": str(index)}
                env |= {"JAX_COORDINATOR_PORT": str(port)}
            else:
                options |= {"coordinator": f"127.0.0.1:{port}", "processes": 2, "process_id": index}
            program = ["-c", SAVE_EVERY_ROUND if save_every_round else ASSERT_DISCONNECTED]
            command = [sys.executable, *program, "sweep", *format_flags(**options)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(
                subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2], **pipes)
            )
        return started[-2:]

    yield start_processes
    for process in started:
        with process:
            process.kill()


def get_saved_updates(directory):
    names = [path.name for path in directory.glob("checkpoints/*/*/*")]
    return max(map(int, filter(str.isdigit, names)), default=0)


def test_a_run_resumes_after_either_process_is_killed_and_with_another_process_count(
    start_sweep, tmp_path, monkeypatch
):
    out = tmp_path / "shared"
    for killed_index in (1, 0):
        previous_updates = get_saved_updates(out)
        processes = start_sweep(out, save_every_round=True)
        while get_saved_updates(out) <= previous_updates:
            assert processes[0].poll() is None, processes[0].communicate()[0]
            time.sleep(0.05)
        processes[killed_index].kill()
        survivor = processes[1 - killed_index]
        assert "Traceback" not in survivor.communicate(timeout=90)[0]
        assert survivor.returncode != 0

    def interrupt_after_save(progress):
        if get_saved_updates(out) > previous_updates:
            raise KeyboardInterrupt

    previous_updates = get_saved_updates(out)
    monkeypatch.setattr("pcmeta.runner.rounds.SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(out, on_progress=interrupt_after_save, **OPTIONS)
    monkeypatch.undo()
    assert pcmeta.Run(out).unfinished_conditions

    primary, secondary = processes = start_sweep(out, use_slurm=True)
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert (primary.returncode, secondary.returncode) == (0, 0), outputs
    assert "in each of 2 processes" in outputs[0]
    assert "Medians" not in outputs[1]
    single_process_run = pcmeta.sweep(tmp_path / "single", **OPTIONS)
    pd.testing.assert_frame_equal(pd.read_csv(out / "curves.csv"), single_process_run.curves())


def test_processes_with_different_options_both_exit_with_an_error(start_sweep, tmp_path):
    for process in start_sweep(tmp_path / "run", second_options={"first_seed": 3}):
        assert "have different options" in process.communicate(timeout=90)[0]
        assert process.returncode == 2
    assert not (tmp_path / "run").exists()


@pytest.fixture
def set_slurm_variables(monkeypatch):
    """Return a function that replaces the environment by SLURM's variables.

    It returns a list that records the process count of each `jax.distributed.initialize`.
    """
    process_counts = []

    def record_process_count(coordinator, process_count, *args, **kwargs):
        process_counts.append(process_count)

    monkeypatch.setattr("jax.distributed.initialize", record_process_count)

    def set_variables(**variables):
        environment = {f"SLURM_{name}": str(value) for name, value in variables.items()}
        monkeypatch.setattr(os, "environ", {"SLURM_STEP_NODELIST": "127.0.0.1"} | environment)
        return process_counts

    return set_variables


@pytest.mark.parametrize(
    ("variables", "processes", "expected"),
    [
        ({}, None, []),
        ({"NTASKS": 4}, None, []),
        ({"NTASKS": 4, "STEP_NUM_TASKS": 1}, None, []),
        ({"NTASKS": 4, "STEP_NUM_TASKS": 2}, None, [2]),
        ({"NTASKS": 4, "STEP_NUM_TASKS": 4}, 1, []),
    ],
)
def test_the_process_count_is_the_task_count_of_the_step(
    set_slurm_variables, variables, processes, expected
):
    process_counts = set_slurm_variables(JOB_ID=1, PROCID=0, LOCALID=0, **variables)
    hosts.initialize_distributed(None, processes, None)
    assert process_counts == expected


@pytest.mark.parametrize(
    ("tasks", "cause"), [("x", "NUM_TASKS is 'x'"), (2, "SLURM_JOB_ID is not set")]
)
def test_invalid_slurm_variables_raise_an_error(set_slurm_variables, tasks, cause):
    set_slurm_variables(STEP_NUM_TASKS=tasks)
    with pytest.raises(pcmeta.PcmetaError, match=f"{cause}.*--processes 1"):
        hosts.initialize_distributed(None, None, None)


@pytest.mark.parametrize(
    ("visible", "variables", "gpus"),
    [
        ("0,1,2,3", {"LOCALID": 2, "STEP_TASKS_PER_NODE": "4(x2)"}, [2]),
        ("0,1,2,3", {"LOCALID": 1, "STEP_TASKS_PER_NODE": "4,2(x3)"}, [1, 3]),
        ("0,1,2,3", {"LOCALID": 0, "STEP_TASKS_PER_NODE": "1(x2)"}, [0, 1, 2, 3]),
        ("0,1", {"LOCALID": 3, "STEP_TASKS_PER_NODE": "4(x2)"}, [1]),
        ("0", {"LOCALID": 3}, [0]),
        ("2,3", {"LOCALID": 1, "GPUS_PER_TASK": 2}, [0, 1]),
        ("0,1", {"LOCALID": 1, "TRES_PER_TASK": "cpu=4,gres/gpu=2"}, [0, 1]),
        ("0,1", {"LOCALID": 1, "TRES_PER_TASK": "gres:gpu:a100:2,cpu:4"}, [0, 1]),
        ("0,1,2,3", {"LOCALID": 2, "GPUS_PER_TASK": 1, "STEP_TASKS_PER_NODE": "4(x2)"}, [2]),
        (
            "0,1,2,3",
            {"LOCALID": 1, "GPUS_PER_TASK": "a100:2", "STEP_TASKS_PER_NODE": "2,2"},
            [1, 3],
        ),
        ("0,1", {"LOCALID": 1, "TRES_PER_TASK": "cpu=4,gres/gpu=1"}, [1]),
        ("", {"LOCALID": 1}, None),
    ],
)
def test_the_visible_gpus_are_divided_among_the_tasks(
    set_slurm_variables, visible, variables, gpus
):
    set_slurm_variables(NODEID=1, **variables)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert select_local_gpus() == gpus


def test_each_step_of_a_job_has_its_own_port(set_slurm_variables):
    coordinators = set()
    for step_id in range(200):
        set_slurm_variables(JOB_ID=4321, STEP_ID=step_id)
        coordinators.add(get_coordinator())
    assert len(coordinators) == 200


@pytest.mark.parametrize(
    ("node_list", "node_count", "host"),
    [
        ("a1,b2", 2, "a1"),
        ("node[007-009,012],login", 5, "node007"),
        ("rack[1,2]-n[07-08]", 4, "rack1-n07"),
        ("node5", 1, "127.0.0.1"),
    ],
)
def test_the_coordinator_is_the_first_node_of_the_step(
    set_slurm_variables, node_list, node_count, host
):
    set_slurm_variables(JOB_ID=1, STEP_NODELIST=node_list, STEP_NUM_NODES=node_count)
    assert get_coordinator().rpartition(":")[0] == host


def test_a_port_in_use_raises_an_error():
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(pcmeta.PcmetaError, match=f"cannot listen on coordinator={coordinator}"):
            select_bind_address(coordinator)


@pytest.fixture
def start_process():
    """Yield a function that runs Python `code`, in which `address` is a free loopback address."""
    processes = []

    def start_process(code):
        preamble = (
            "from pcmeta.backend import hosts\n"
            "from pcmeta.cli import run_with_error_handling\n"
            f"address = '127.0.0.1:{find_free_port()}'\n"
            "hosts.STARTUP_NOTICE_SECONDS = 1\n"
        )
        command = [sys.executable, "-c", preamble + code]
        pipes = {"stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


def make_connect_code(process_id):
    """Return code that waits for the second of two processes, as the command line would."""
    connect = f"hosts.initialize_distributed(address, 2, {process_id})"
    return f"run_with_error_handling(lambda _: {connect}, [])"


def read_until(process, text):
    assert any(text in line for line in process.stderr)


@pytest.mark.parametrize("process_id", [0, 1])
def test_sigint_interrupts_the_wait_for_other_processes(start_process, process_id):
    process = start_process(make_connect_code(process_id))
    read_until(process, "waiting for all 2 processes")
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130


def test_a_loopback_coordinator_listens_on_loopback_only(start_process):
    process = start_process(make_connect_code(0))
    read_until(process, "waiting for all 2 processes")
    sockets = psutil.Process(process.pid).net_connections()
    (address,) = [entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN]
    assert address.removeprefix("::ffff:") == "127.0.0.1"


def test_sigint_interrupts_a_wait_inside_jax(start_process):
    process = start_process(
        "import jax, sys, threading\n"
        "threading.Timer(1, print, ['inside'], {'file': sys.stderr}).start()\n"
        "connect = lambda _: jax.distributed.initialize(\n"
        "    address, 2, 0, [0], coordinator_bind_address=address)\n"
        "run_with_error_handling(connect, [])"
    )
    read_until(process, "inside")
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    assert process.stderr.read().count("interrupted") == 1


def test_a_startup_timeout_is_a_one_line_error(start_process):
    process = start_process("hosts.STARTUP_TIMEOUT_SECONDS = 1\n" + make_connect_code(0))
    assert "not all 2 processes started" in process.communicate(timeout=60)[1].splitlines()[-1]
    assert process.returncode == 2
