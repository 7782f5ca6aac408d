"""The task count, task index, coordinator and GPUs of a SLURM step, from `srun`'s variables."""

import os
import re
import zlib

from pcmeta.errors import check_input

SINGLE_PROCESS_HINT = "pass --processes 1 to run a single process"
# These identify the first process of a step, and the index of this process.
_REQUIRED_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_PROCID", "SLURM_LOCALID")
_PORTS = range(61_440, 65_536)  # above the ephemeral ports of Linux


def get_task_count() -> int:
    """Return the number of tasks in this step, or 1 outside a step.

    Raises:
        PcmetaError: If the count is invalid, or a variable that several tasks need is unset.
    """
    text = os.environ.get("SLURM_STEP_NUM_TASKS") or "1"  # SLURM_NTASKS may be the whole job's
    check_input(
        text.isdecimal() and int(text) > 0,
        f"SLURM_STEP_NUM_TASKS is {text!r}; expected a positive integer, or {SINGLE_PROCESS_HINT}",
    )
    if int(text) > 1:
        for name in _REQUIRED_VARIABLES:
            check_input(
                name in os.environ,
                f"SLURM_STEP_NUM_TASKS is {text}, but {name} is not set; {SINGLE_PROCESS_HINT}",
            )
        # JAX needs this variable too to detect SLURM, but `srun --preserve-env` does not set it.
        os.environ.setdefault("SLURM_NTASKS", text)
    return int(text)


def get_task_index() -> int | None:
    """Return this task's index in its step."""
    return _read_integer("SLURM_PROCID")


def get_coordinator() -> str:
    """Return HOST:PORT of the step's first task. Each step of a job has its own port."""
    job_offset = zlib.crc32(os.environ["SLURM_JOB_ID"].encode())
    step_port = _PORTS[(job_offset + (_read_integer("SLURM_STEP_ID") or 0)) % len(_PORTS)]
    host = "127.0.0.1" if _read_integer("SLURM_STEP_NUM_NODES") == 1 else _get_first_node()
    return f"{host}:{os.environ.get('JAX_COORDINATOR_PORT') or step_port}"


def _get_first_node() -> str:
    """Return the first name of a node list: `rack1-n07` for `rack[1-2]-n[07,09],login`."""
    first_of_ranges = re.sub(r"\[(\w+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
    return first_of_ranges.partition(",")[0]


def select_local_gpus() -> list[int] | None:
    """Return the indices of the visible GPUs that this task should use, or None to let JAX choose.

    JAX would choose the index SLURM_LOCALID, which a task that is bound to its own GPUs cannot see.
    """
    local_index = _read_integer("SLURM_LOCALID")
    visible_count = len(re.findall(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")))
    if local_index is None or not visible_count or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    gpus = list(range(visible_count))
    # Under --gpu-bind=none, a task also sees the GPUs of the other tasks.
    if visible_count <= _count_gpus_per_task():
        return gpus
    stride = _count_tasks_on_node() or visible_count
    return gpus[local_index::stride] or [local_index % visible_count]


def _count_gpus_per_task() -> int:
    """Return the count of `--gpus-per-task`, as in `2`, `a100:2` or `gres/gpu=2`; 0 if unset."""
    requested = re.search(r"(\d+)$", os.environ.get("SLURM_GPUS_PER_TASK", "")) or re.search(
        r"gpu[^,]*[=:](\d+)(?:,|$)", os.environ.get("SLURM_TRES_PER_TASK", "")
    )
    return int(requested[1]) if requested else 0


def _count_tasks_on_node() -> int | None:
    """Return this node's entry of a run-length list: `2(x3),1` stands for 2, 2, 2, 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    task_counts = [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]
    node_index = _read_integer("SLURM_NODEID")
    if node_index is None or node_index >= len(task_counts):
        return None
    return task_counts[node_index]


def _read_integer(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
