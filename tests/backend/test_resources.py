"""The core count and the free_gigabytes memory, read from fake cgroup trees."""

import os
from types import SimpleNamespace

import pytest

from pcmeta.backend import resources
from pcmeta.backend.executors import detect_executor

GB, NO_LIMIT = 10**9, 9223372036854771712


@pytest.fixture
def make_cgroups(tmp_path, monkeypatch):
    """Fake a machine with 64 cores and 500 GB free, and return a function that adds cgroups."""
    monkeypatch.setattr(resources, "_PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500 * GB))

    def write_files(membership, mounts, files):
        lines = ["1 0 8:1 / / rw - ext4 /dev/sda1 rw"]
        for root, directory, file_system, options in mounts:
            mount_point = str(tmp_path / directory).replace(" ", r"\040")
            lines.append(
                f"2 1 0:3 {root} {mount_point} rw shared:4 - {file_system} cgroup {options}"
            )
        for name, text in (files | {"cgroup": membership, "mountinfo": "\n".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


def get_cores_and_gigabytes():
    return resources.get_core_count(), resources.get_free_memory() / GB


def test_without_cgroups_the_machine_is_the_limit(make_cgroups):
    assert get_cores_and_gigabytes() == (64, 500)


def test_version_2_applies_the_lowest_limit_of_any_ancestor(make_cgroups):
    stat = f"anon {GB}\nfile {6 * GB}\nshmem {GB}\nactive_file {2 * GB}\ninactive_file {3 * GB}"
    files = {
        "v 2/job/memory.max": 8 * GB,
        "v 2/job/memory.current": 7 * GB,
        "v 2/job/memory.stat": stat,
        "v 2/job/cpu.max": "250000 100000",
        "v 2/job/step/memory.max": 100 * GB,
        "v 2/job/step/cpu.max": "800000 100000",
        "v 2/job/step/task/memory.max": "max",
        "v 2/job/step/task/cpu.max": "max 100000",
        "v 2/other/memory.max": GB,
    }
    make_cgroups("0::/job/step/task", [("/", "v 2", "cgroup2", "rw")], files)
    assert get_cores_and_gigabytes() == (3, 6)
    executor = detect_executor()
    assert executor.batched or len(executor.workers) == 3


def test_version_1_limits_apply_next_to_an_empty_version_2(make_cgroups):
    files = {
        "memory/memory.limit_in_bytes": NO_LIMIT,
        "memory/job/memory.limit_in_bytes": 4 * GB,
        "memory/job/memory.usage_in_bytes": 4 * GB,
        "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GB}",
        "memory/job/step/memory.limit_in_bytes": NO_LIMIT,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100_000,
        "cpu/own/cpu.cfs_quota_us": 50_000,
        "cpu/own/cpu.cfs_period_us": 100_000,
    }
    mounts = [
        ("/", "memory", "cgroup", "rw,memory"),
        ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    make_cgroups("4:memory:/job/step\n3:cpuset:/\n2:cpu,cpuacct:/own\n0::/", mounts, files)
    assert get_cores_and_gigabytes() == (1, 3)


@pytest.mark.parametrize(
    ("cgroup", "root", "free_gigabytes"),
    [
        ("/", "/", 2),  # a container with a cgroup namespace
        ("/docker/a", "/docker/a", 2),  # a container without one
        ("/docker/a", "/docker/b", 500),  # the mount is of another cgroup
        ("/../a", "/", 500),
    ],
)
def test_a_container_finds_its_cgroup_at_the_mount_point(
    make_cgroups, cgroup, root, free_gigabytes
):
    make_cgroups(f"0::{cgroup}", [(root, "v2", "cgroup2", "rw")], {"v2/memory.max": 2 * GB})
    assert get_cores_and_gigabytes() == (64, free_gigabytes)


@pytest.mark.parametrize(
    ("files", "free_gigabytes"),
    [
        ({"v2/memory.max": 900 * GB, "v2/cpu.max": "9900000 100000"}, 500),
        ({"v2/memory.max": "max", "v2/memory.high": 3 * GB, "v2/memory.current": GB}, 2),
        ({"v2/memory.high": GB, "v2/memory.current": 2 * GB}, 0),
    ],
)
def test_limits_are_capped_by_the_machine_and_include_memory_high(
    make_cgroups, files, free_gigabytes
):
    make_cgroups("0::/", [("/", "v2", "cgroup2", "rw")], files)
    assert get_cores_and_gigabytes() == (64, free_gigabytes)
