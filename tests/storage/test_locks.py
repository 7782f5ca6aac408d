"""Locking on file systems that have no `flock`, or are read-only."""

import errno
import io
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS, format_flags

import pcmeta
from pcmeta import PcmetaError
from pcmeta.storage.locks import lock_file

fcntl = pytest.importorskip("fcntl")

OPTIONS = TINY_SETTINGS | {"tasks": "oracle:horizon=2", "agents": "rl2", "seeds": 1, "steps": 64}
# Takes a soft lock on the path in its first argument, and sends itself the signal in its second.
HOLDER_SCRIPT = """
import errno, fcntl, os, pathlib, sys, time
from pcmeta.cli import run_with_error_handling
from pcmeta.storage.locks import lock_file

def raise_unsupported(*_):
    raise OSError(errno.ENOSYS, "")

def hold_lock(args):
    with lock_file(pathlib.Path(args[0]), "busy"):
        os.kill(os.getpid(), int(args[1]))
        time.sleep(60)

fcntl.flock = raise_unsupported
run_with_error_handling(hold_lock, sys.argv[1:])
"""


class FinishedSweep(NamedTuple):
    directory: Path
    options: dict  # of its command


@pytest.fixture(scope="module", params=[False, True], ids=["run", "grid"])
def finished_sweep(request, tmp_path_factory):
    directory, is_grid = tmp_path_factory.mktemp("finished"), request.param
    pcmeta.sweep(directory, grid={"entropy_weight": [0.1, 0.2]} if is_grid else None, **OPTIONS)
    grid_option = {"grid": "entropy_weight=0.1,0.2"} if is_grid else {}
    return FinishedSweep(directory, OPTIONS | grid_option)


def make_flock_fail(monkeypatch, error_code):
    def raise_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", raise_error)


def kill_lock_holder(path, signal_number):
    command = [sys.executable, "-c", HOLDER_SCRIPT, path, str(int(signal_number))]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert process.returncode in (128 + signal_number, -signal_number), process.stderr


def make_read_only(monkeypatch, directory):
    """Make writes under `directory` fail, and return the list to which their paths are added."""
    attempted_paths = []

    def patch_function(module, name, is_write):
        original = getattr(module, name)

        def call_unless_write(path, *args, **kwargs):
            if str(path).startswith(str(directory)) and is_write(*args, **kwargs):
                attempted_paths.append(path)
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return original(path, *args, **kwargs)

        monkeypatch.setattr(module, name, call_unless_write)

    patch_function(os, "open", lambda flags, *_, **__: flags & (os.O_WRONLY | os.O_RDWR))
    patch_function(io, "open", lambda mode="r", *_, **__: set(mode) & set("wax+"))
    for name in ("mkdir", "replace", "unlink", "rmdir"):
        patch_function(os, name, lambda *_, **__: True)
    return attempted_paths


@pytest.mark.filterwarnings("error")
def test_stale_lock_of_another_host_is_named_and_can_be_deleted(tmp_path, monkeypatch):
    path = tmp_path / ".lock"
    kill_lock_holder(path, signal.SIGKILL)
    path.write_text(path.read_text().replace(socket.gethostname(), "another-node"))
    make_flock_fail(monkeypatch, errno.ENOSYS)
    with pytest.raises(PcmetaError, match=f"busy; .* delete {path}$"), lock_file(path, "busy"):
        pass
    path.unlink()
    with lock_file(path, "busy"):
        assert path.exists()


def test_stale_lock_of_this_host_is_taken_over(tmp_path, monkeypatch):
    path = tmp_path / ".lock"
    kill_lock_holder(path, signal.SIGKILL)
    stale_content = path.read_text()
    make_flock_fail(monkeypatch, errno.ENOSYS)
    with lock_file(path, "busy"):
        assert path.read_text() != stale_content


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_terminated_process_leaves_no_lock(tmp_path, signal_number):
    kill_lock_holder(tmp_path / ".lock", signal_number)
    assert not (tmp_path / ".lock").exists()


def test_failure_to_lock_names_the_file(tmp_path, monkeypatch):
    make_flock_fail(monkeypatch, errno.ENOLCK)
    path = tmp_path / ".lock"
    expected_message = f"could not lock {path}: No locks"
    with pytest.raises(PcmetaError, match=expected_message), lock_file(path, "busy"):
        pass


def test_finished_sweep_reports_without_writes_or_free_memory(
    finished_sweep, monkeypatch, run_cli, get_cli_error
):
    directory, options = finished_sweep
    attempted_paths = make_read_only(monkeypatch, directory)
    with monkeypatch.context() as patch:
        patch.setattr("pcmeta.backend.resources.get_free_memory", lambda: 0)
        assert "Medians" in run_cli("sweep", *format_flags(**options, out=directory))
    assert not attempted_paths
    message = get_cli_error("figures", directory)
    assert f"cannot write {directory}" in message and "Read-only file system" in message
    assert get_cli_error("sweep", *format_flags(**options | {"seeds": 2}, out=directory))


def test_missing_tables_are_written_if_the_directory_is_writable(
    finished_sweep, tmp_path, monkeypatch, run_cli
):
    directory = shutil.copytree(finished_sweep.directory, tmp_path / "copy")
    flags = list(format_flags(**finished_sweep.options, out=directory))
    expected = (directory / "summary.csv").read_text()
    (directory / "summary.csv").unlink()
    with monkeypatch.context() as patch:
        make_read_only(patch, directory)
        assert "Medians" in run_cli("sweep", *flags)
    run_cli("sweep", *flags)
    assert (directory / "summary.csv").read_text() == expected


def test_unfinished_read_only_sweep_is_rejected_before_training(
    finished_sweep, tmp_path, monkeypatch, get_cli_error
):
    directory = shutil.copytree(finished_sweep.directory, tmp_path / "copy")
    shutil.rmtree(next(directory.glob("**/rl2/[1-9]")))
    make_read_only(monkeypatch, directory)
    message = get_cli_error("sweep", *format_flags(**finished_sweep.options, out=directory))
    assert f"cannot write {directory}" in message
