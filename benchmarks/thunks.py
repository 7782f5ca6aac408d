"""Count the kernels, launches and synchronisations of a GPU program, from XLA's dump of thunks."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

_THUNK_LINE = re.compile(r"( *)(\d+): (k\w+)")
# A loop's condition comes first, and its label is not indented, so it is not matched.
_LABEL_LINE = re.compile(r"( *)(body|\w*branch\w*):")


class OperationCounts(NamedTuple):
    """What a program requires of the device and of the host.

    Attributes:
        kernels: Device operations, copies included. A library call counts as one.
        host_launches: Launches from the host. A CUDA graph counts as one.
        host_waits: Times that the host blocks to read a value from the device.
    """

    kernels: int = 0
    host_launches: int = 0
    host_waits: int = 0

    @classmethod
    def from_sum(cls, terms: Iterable[Self]) -> Self:
        """Return the elementwise sum of `terms`."""
        return cls(*map(sum, zip(*terms, strict=True)))

    def multiply_by(self, factor: int) -> Self:
        """Return each count times `factor`."""
        return type(self)(*(factor * count for count in self))


@dataclass
class Thunk:
    """One operation of XLA's GPU runtime.

    Attributes:
        kind: XLA's name for it, such as `kWhile`.
        trip_count: A loop's number of iterations, if XLA knows it.
        children: Nested sequences: a graph's content, a loop's condition and body, or branches.
    """

    kind: str
    trip_count: int | None = None
    children: list[list[Thunk]] = field(default_factory=lambda: [[]])

    @property
    def body(self) -> list[Thunk]:
        return self.children[-1]

    def count_operations(self) -> OperationCounts:
        """Count one execution: one trip of a loop of unknown length, and the longest branch."""
        children = [count_operations(child) for child in self.children]
        host_wait = OperationCounts(host_waits=1)
        if self.kind == "kCommandBuffer":
            return OperationCounts(children[0].kernels, host_launches=1)
        if self.kind == "kConditional":
            return OperationCounts.from_sum([max(children), host_wait])
        if self.kind == "kWhile" and self.trip_count is None:
            return OperationCounts.from_sum([*children, host_wait])
        if self.kind == "kWhile" and self.trip_count is not None:
            return children[1].multiply_by(self.trip_count)
        return children[0] if self.children[0] else OperationCounts(kernels=1, host_launches=1)


def count_operations(thunks: Iterable[Thunk]) -> OperationCounts:
    """Return the total counts of `thunks`."""
    return OperationCounts.from_sum(thunk.count_operations() for thunk in thunks)


def find_loops(thunks: Iterable[Thunk]) -> Iterator[Thunk]:
    """Yield the loops among `thunks`, without descending into them."""
    return (thunk for thunk in thunks if thunk.kind == "kWhile")


def parse_thunks(sequence: str, metadata: str, hlo_text: str) -> list[Thunk]:
    """Return a program's top-level thunks.

    Args:
        sequence: XLA's `thunk_sequence` dump.
        metadata: XLA's `thunk_metadata` dump, which maps thunk ids to HLO instructions.
        hlo_text: The scheduled HLO, which has the loops' trip counts.
    """
    annotations = re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', metadata)
    instruction_names = {int(thunk_id): name for name, thunk_id in annotations}
    loops = re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', hlo_text)
    trip_counts = {name: int(count) for name, count in loops}
    root = Thunk("program")
    stack = [(-1, root)]  # the enclosing thunks, with their indentation
    for line in sequence.splitlines():
        if not (match := _THUNK_LINE.match(line) or _LABEL_LINE.match(line)):
            continue
        indentation = len(match[1])
        while stack[-1][0] >= indentation:
            stack.pop()
        _, parent = stack[-1]
        if match.re is _LABEL_LINE:
            parent.children.append([])
            continue
        thunk = Thunk(match[3], trip_counts.get(instruction_names.get(int(match[2]))))
        parent.body.append(thunk)
        stack.append((indentation, thunk))
    return root.body
