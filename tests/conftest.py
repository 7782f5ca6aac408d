"""The environment of the test suite, and the fixtures that all tests share."""

import os
import shutil
import tempfile

import pytest
import shapes

shapes.patch_import_hook()

# One temporary compilation cache for the workers and their subprocesses, so that the user's cache
# is untouched. JAX reads these variables on import.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="pcmeta-tests-")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle threads would spin on the other workers' cores
os.environ["JAX_NUM_CPU_DEVICES"] = "4"  # to simulate GPUs
os.environ["PCMETA_PROGRESS"] = "0"  # progress lines on stderr depend on the elapsed time
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # tiny programs mostly cost compile time


@pytest.hookimpl(trylast=True)  # jaxtyping must install its import hook before pcmeta is imported
def pytest_configure():
    """Compile every program with XLA's older, faster emitters and without its slowest passes.

    XLA_FLAGS overrides an executor's options, so backend/test_compile_options.py runs the shipped
    options in a subprocess.
    """
    from pcmeta.backend.compile_options import CPU_OPTIMIZATION_LEVEL, SLOW_CPU_PASSES

    os.environ["XLA_FLAGS"] = (
        f"--xla_backend_optimization_level={CPU_OPTIMIZATION_LEVEL} "  # see `enable_optimizations`
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
        f"--xla_disable_hlo_passes=cpu-parallel-task-assigner,{','.join(SLOW_CPU_PASSES)}"
    )


def pytest_unconfigure():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        shutil.rmtree(os.environ["JAX_COMPILATION_CACHE_DIR"])


@pytest.fixture(scope="session", autouse=True)
def temporary_state_directory(tmp_path_factory):
    """Keep the records of trusted specs out of the user's home, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def enable_optimizations():
    """Compile with optimizations, for a test whose programs take longer to run than to compile."""
    import jax

    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs `pcmeta ARGS` in this process, and returns its stdout."""
    from pcmeta.cli import main

    def run_command(*args):
        main([str(arg) for arg in args])
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def get_cli_error(run_cli, capsys):
    """Return a function that runs a command that must fail, and returns its one-line error."""

    def run_command(*args):
        with pytest.raises(SystemExit) as exit_info:
            run_cli(*args)
        assert exit_info.value.code == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command
