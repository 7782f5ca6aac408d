"""The policy on which of the specs in a run's config may be imported.

Importing a spec executes code, and anyone can write a config. So a spec is imported only if the
user has typed it, in this call or in an earlier sweep, or has passed `trust_code`. Sweeps record
their specs in the user's state directory, which is outside every run.
"""

import dataclasses
import hashlib
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pcmeta.config.setting_values import OBJECT_PREFIX, PYTHON_PREFIX, is_custom_code
from pcmeta.config.specs import PYTHON_FAMILY, TaskSpec
from pcmeta.errors import PcmetaError, check_input


class UntrustedCodeError(PcmetaError):
    """A run names code that this user has not trusted."""


class CodeSpec(NamedTuple):
    """The spec of a task, an agent or a cell, which may be built in."""

    kind: Literal["task", "agent", "cell"]
    spec: Any

    @property
    def key(self) -> str | None:
        """The import path with the arguments that its code receives. None if there is no import."""
        if not isinstance(self.spec, str):
            return None
        if self.kind == "task":
            return _get_task_key(self.spec)
        if self.kind == "agent":
            is_imported = self.spec.strip().startswith(PYTHON_PREFIX)
        else:
            is_imported = is_custom_code("cell", self.spec) and not self.spec.startswith(
                OBJECT_PREFIX
            )
        return json.dumps([self.kind, self.spec]) if is_imported else None


@dataclasses.dataclass(frozen=True)
class TrustPolicy:
    """The code that one call may import, in addition to the specs that sweeps have recorded."""

    trust_code: bool = False
    typed_keys: frozenset[str | None] = frozenset()

    def __post_init__(self) -> None:
        is_bool = isinstance(self.trust_code, bool)
        check_input(is_bool, f"trust_code must be True or False, not {self.trust_code!r}")

    def add_specs(self, typed_specs: Iterable[CodeSpec]) -> Self:
        """Return a copy that also trusts `typed_specs`."""
        keys = self.typed_keys | {code.key for code in typed_specs}
        return dataclasses.replace(self, typed_keys=keys)

    def check_spec(self, code: CodeSpec, origin: Path | str) -> None:
        """Raise `UntrustedCodeError` unless `code`, which `origin` names, may be imported."""
        key = code.key
        if key is None or self.trust_code or key in self.typed_keys:
            return
        if not _get_record_path(key).is_file():
            raise UntrustedCodeError(
                f"{origin} names the {code.kind} {code.spec!r}; importing it would execute code, "
                "and no sweep of this user has used that spec. If you trust it, give --trust-code "
                "(in Python, trust_code=True to Run, Grid or sweep)"
            )


def record_trusted_specs(trusted_specs: Iterable[CodeSpec]) -> None:
    """Trust `trusted_specs` in this user's later calls. Each gets a file, so no lock is needed."""
    for code in trusted_specs:
        if code.key is None or (path := _get_record_path(code.key)).is_file():
            continue
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.write_text(code.key + "\n", encoding="utf-8")
        except OSError as error:
            warnings.warn(
                f"cannot write {path.parent}: {error.strerror}; opening this run will need "
                f"--trust-code for {code.spec}. Set XDG_STATE_HOME to a writable directory",
                stacklevel=2,
            )


def _get_task_key(spec: str) -> str | None:
    try:
        parsed = TaskSpec.from_string(spec)
    except PcmetaError:
        return None  # the name of a task object, which cannot be imported
    if parsed.family != PYTHON_FAMILY:
        return None
    # The options that pcmeta itself reads, such as the horizon, are not in `env_options`.
    return json.dumps(["task", parsed.source, parsed.env_options], sort_keys=True)


def _get_record_path(key: str) -> Path:
    state_directory = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state_directory.is_absolute():  # the XDG specification ignores a relative path
        state_directory = Path.home() / ".local" / "state"
    return state_directory / "pcmeta" / "trusted" / hashlib.sha256(key.encode()).hexdigest()
