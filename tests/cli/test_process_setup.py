"""Process-wide setup by the command line: the output streams and the compilation cache."""

import os
import subprocess
import sys
from compression import zstd
from pathlib import Path

import pcmeta

COMPILE_TWO_PROGRAMS = """
from pcmeta.cli.compilation_cache import enable_compilation_cache
enable_compilation_cache()
import jax, numpy
for size in (2, 3):
    jax.jit(jax.numpy.sin)(numpy.ones(size))
print(jax.config.values["jax_compilation_cache_max_size"])
"""


def run_python(*args, env=None, stdout=subprocess.PIPE):
    command, root = [sys.executable, *args], Path(__file__).parents[2]
    return subprocess.run(command, env=env, cwd=root, stdout=stdout, stderr=subprocess.PIPE)


def test_truncated_cache_entries_are_replaced_silently(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    max_size = int(run_python("-c", COMPILE_TWO_PROGRAMS, env=env).stdout)
    assert 0 < max_size <= 10**9
    entries = list(tmp_path.rglob("jit_sin-*-cache"))
    for entry, length in zip(entries, (0, 100), strict=True):
        os.truncate(entry, length)

    assert run_python("-c", COMPILE_TWO_PROGRAMS, env=env).stderr == b""
    assert all(zstd.decompress(entry.read_bytes()) for entry in entries)


def test_help_is_utf8_when_the_default_encoding_lacks_greek():
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = run_python("-m", "pcmeta", "sweep", "--help", env=env)
    assert (process.returncode, process.stderr) == (0, b"")
    assert max(process.stdout.decode("utf-8")) > "\xff"


def test_broken_pipe_exits_silently():
    read_end, write_end = os.pipe()
    os.close(read_end)
    process = run_python("-m", "pcmeta", "--help", stdout=write_end)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (141, b"")


def test_version_is_printed(run_cli):
    assert run_cli("--version") == f"pcmeta {pcmeta.__version__}\n"
