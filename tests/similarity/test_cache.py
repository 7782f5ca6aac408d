"""The cache files in a run's analysis directory."""

import pandas as pd
import pytest

from pcmeta import PcmetaError
from pcmeta.similarity.agent_comparison import AgentComparison
from pcmeta.similarity.cache import ComparisonCacheFile


def test_write_deletes_only_stale_cache_files(tmp_path):
    old, new = (ComparisonCacheFile.from_inputs(tmp_path, "rl2", (value,), ()) for value in (1, 2))
    comparison = AgentComparison(pd.DataFrame({"d_s": [1.0]}), {})
    old.write_comparison(comparison)
    user_files = {tmp_path / name for name in ("rl2.txt", "rl2.old.npz", f"{old.path.name}.bak")}
    for path in user_files:
        path.touch()
    new.write_comparison(comparison)
    assert set(tmp_path.iterdir()) == {new.path, *user_files}


def test_read_reports_a_corrupt_file(tmp_path):
    file = ComparisonCacheFile.from_inputs(tmp_path, "rl2", (), ())
    file.path.write_bytes(b"not an archive")
    with pytest.raises(PcmetaError, match=f"{file.path.name} is damaged"):
        file.read_comparison()
