"""The cores and memory that this process may use: the machine's, within its cgroups' limits.

A batch job or a container is a cgroup. The limits of all of its ancestors apply to it too.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROC_DIRECTORY = Path("/proc/self")


class _MemoryFiles(NamedTuple):
    """The names of a cgroup's files for one memory limit."""

    limit: str
    usage: str
    counter_prefix: str  # of the counters in memory.stat that include the descendants


class _CgroupMount(NamedTuple):
    root: str  # the cgroup that appears at the mount point
    mount_point: Path


_MEMORY_FILES = (
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # version 1
    _MemoryFiles("memory.max", "memory.current", ""),
    _MemoryFiles("memory.high", "memory.current", ""),  # above this, a process is throttled
)


def get_core_count() -> int:
    """Return how many threads can run at once, given the CPU affinity and the cgroups' quotas."""
    # The affinity already reflects a cgroup's cpuset.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [quota for cgroup in _find_cgroups("cpu") for quota in _read_core_quotas(cgroup)]
    return min([allowed or 1, *quotas])


def get_free_memory() -> int:
    """Return the bytes of host memory that can still be allocated, counting page cache as free."""
    limits = [size for cgroup in _find_cgroups("memory") for size in _read_free_bytes(cgroup)]
    return min([psutil.virtual_memory().available, *limits])


def _read_core_quotas(cgroup: Path) -> Iterator[int]:
    """Yield the CPU quotas of `cgroup`, rounded up to whole cores."""
    version_1 = [_read_text(cgroup / "cpu.cfs_quota_us"), _read_text(cgroup / "cpu.cfs_period_us")]
    version_2 = _read_text(cgroup / "cpu.max").split()
    for fields in (version_1, version_2):
        if len(fields) == 2 and all(map(str.isdigit, fields)):  # unlimited is "-1" or "max"
            quota, period = map(int, fields)
            yield math.ceil(quota / period)


def _read_free_bytes(cgroup: Path) -> Iterator[int]:
    """Yield the bytes that remain under each memory limit of `cgroup`."""
    counters = dict(re.findall(r"(\w+) (\d+)", _read_text(cgroup / "memory.stat")))
    for files in _MEMORY_FILES:
        if (limit := _read_text(cgroup / files.limit)).isdigit():
            # Unlike "cache" and "file", these two exclude tmpfs, which cannot be evicted.
            names = (f"{files.counter_prefix}active_file", f"{files.counter_prefix}inactive_file")
            cache_bytes = sum(int(counters.get(name, 0)) for name in names)
            used_bytes = max(int(_read_text(cgroup / files.usage) or 0) - cache_bytes, 0)
            yield max(int(limit) - used_bytes, 0)


def _find_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups, and of their mounted ancestors."""
    for line in _read_text(_PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # version 2 lists none
            continue
        cgroup = PurePosixPath(path)
        for root, mount_point in _find_mounts(controller if controllers else None):
            if cgroup.is_relative_to(root) and ".." not in cgroup.parts:
                relative = cgroup.relative_to(root)
                yield from (mount_point / level for level in (relative, *relative.parents))


def _find_mounts(controller: str | None) -> Iterator[_CgroupMount]:
    """Yield the mounts of a version 1 `controller`, or those of version 2 if it is None."""
    for line in _read_text(_PROC_DIRECTORY / "mountinfo").splitlines():
        mount_fields, _, source_fields = (part.split() for part in line.partition(" - "))
        file_system, options = source_fields[0], source_fields[-1].split(",")
        is_version_2 = file_system == "cgroup2" and controller is None
        if is_version_2 or (file_system == "cgroup" and controller in options):
            root, mount_point = map(_unescape_octal, mount_fields[3:5])
            yield _CgroupMount(root, Path(mount_point))


def _unescape_octal(field: str) -> str:
    """Decode the octal escapes with which the kernel writes spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_text(path: Path) -> str:
    """Return the text of `path`, or "" if it is unreadable, as without the controller or Linux."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
