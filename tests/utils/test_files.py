"""Files are replaced atomically, and keep their permissions."""

import errno
import os
import stat
import sys

import pandas as pd
import pytest

from pcmeta import PcmetaError
from pcmeta.utils.csv_files import write_csv
from pcmeta.utils.files import get_temporary_path, write_atomically


@pytest.mark.parametrize(
    ("error", "expected_type", "pattern"),
    [
        (OSError(errno.ENOSPC, "No space left"), PcmetaError, r"cannot write .*out: No space left"),
        (ValueError("a bug"), ValueError, "a bug"),
    ],
)
def test_a_failed_write_leaves_only_the_old_file(tmp_path, error, expected_type, pattern):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(expected_type, match=pattern), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise error
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_a_link_at_the_temporary_path_is_not_followed(tmp_path, create_link):
    link_target, path = tmp_path / "target", tmp_path / "out"
    link_target.write_text("old")
    create_link(link_target, get_temporary_path(path))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert (link_target.read_text(), path.read_text()) == ("old", "new")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_rewritten_file_keeps_its_mode_and_is_private_while_it_is_written(tmp_path, mode):
    path = tmp_path / "out"
    path.write_text("old")
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path) == 0o600
    assert (path.read_text(), get_mode(path)) == ("new", mode)


def test_a_new_file_gets_the_mode_of_the_umask(tmp_path):
    (tmp_path / "expected").touch()
    write_csv(pd.DataFrame({"a": [1]}), tmp_path / "out")
    assert get_mode(tmp_path / "out") == get_mode(tmp_path / "expected")
