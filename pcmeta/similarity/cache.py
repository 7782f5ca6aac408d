"""The cache of comparisons in a run's `analysis/` directory."""

import hashlib
import io
from pathlib import Path
from typing import NamedTuple, Self
from zipfile import BadZipFile

import jax
import numpy as np
import pandas as pd
from jaxtyping import PyTree

from pcmeta.errors import PcmetaError
from pcmeta.similarity.agent_comparison import AgentComparison
from pcmeta.utils.files import write_atomically
from pcmeta.version import __version__


class ComparisonCacheFile(NamedTuple):
    """The file `directory/name.digest.npz`, which holds one `AgentComparison`.

    The digest covers all inputs of the comparison, so a changed input is a cache miss.
    """

    directory: Path
    name: str
    digest: str

    @classmethod
    def from_inputs(cls, directory: Path, name: str, settings: tuple, arrays: PyTree) -> Self:
        """Hash pcmeta's version, the `repr` of `settings` and the bytes of `arrays`."""
        digest = hashlib.sha256(repr((__version__, settings)).encode())
        for array in jax.tree.leaves(arrays):
            digest.update(array.tobytes())
        return cls(directory, name, digest.hexdigest()[:16])

    @property
    def path(self) -> Path:
        return self.directory / f"{self.name}.{self.digest}.npz"

    def write_comparison(self, comparison: AgentComparison) -> None:
        """Save `comparison`, and delete the files with the same name and another digest."""
        csv_text = comparison.table.to_csv(index=False)
        with write_atomically(self.path) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, table=csv_text, **comparison.state_samples)
        pattern = f"{self.name}.{'[0-9a-f]' * len(self.digest)}.npz"
        for stale_path in set(self.directory.glob(pattern)) - {self.path}:
            stale_path.unlink()

    def read_comparison(self) -> AgentComparison:
        """Load the comparison. Raise `PcmetaError` if the file is corrupt."""
        try:
            with np.load(self.path) as file:
                arrays = dict(file)
            table = pd.read_csv(io.StringIO(str(arrays.pop("table"))))
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise PcmetaError(
                f"cache file {self.path} is damaged; delete it to have it recomputed"
            ) from error
        return AgentComparison(table, arrays)
