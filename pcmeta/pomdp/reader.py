"""The parser of Cassandra's .POMDP format, which docs/pomdp-files.md describes."""

import math
import os
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from pcmeta.errors import PcmetaError, check_input
from pcmeta.pomdp.arrays import SUM_TOLERANCE, as_sparse_array, find_unnormalized_row, sum_rows
from pcmeta.pomdp.dynamics import OutcomeList
from pcmeta.pomdp.entries import WildcardArray
from pcmeta.pomdp.limits import check_model_size, uses_dense_digest
from pcmeta.pomdp.model import MAX_REWARD, POMDP, TABLE_AXES
from pcmeta.pomdp.tokens import NUMBER, Token, TokenStream

MAX_CHARACTERS = 100_000_000
# One short entry, such as `identity`, can assign a whole matrix, so the file's length does not
# bound the number of stored values.
MAX_STORED_VALUES = 50_000_000

_SPACES = ("actions", "states", "observations")
_REQUIRED_FIELDS = ("values", *_SPACES)
_PREAMBLE_FIELDS = ("discount", *_REQUIRED_FIELDS, "start")
_START_MODES = ("include", "exclude")
_REWARD_SIGNS = {"reward": 1.0, "rewards": 1.0, "cost": -1.0, "costs": -1.0}
_RESERVED_WORDS = ("*", "uniform", "identity", "reset")
_WILDCARD = slice(None)


def read_pomdp(path: str | os.PathLike[str], discount: float | None = None) -> POMDP:
    """Read a file in Cassandra's .POMDP format.

    Args:
        path: The file.
        discount: The discount to use if the file has none.

    Returns:
        The model. Costs (`values: cost`) become negative rewards.

    Raises:
        PcmetaError: If the file cannot be read, or is invalid. The message gives the line.
    """
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise PcmetaError(f"cannot read {path}: {error.strerror}") from error
    return parse_pomdp(text, str(path), discount)


def parse_names(content: bytes, space: str) -> Mapping[str, int]:
    """Parse the names that a file declares for the elements of one space.

    Args:
        content: The content of a valid .POMDP file.
        space: `actions`, `states` or `observations`.

    Returns:
        The index of each name. Empty if the file declares only a count.
    """
    tokens = TokenStream(content.decode("utf-8-sig", errors="replace"), name="")
    return _Preamble(tokens).spaces[space].indices


def parse_pomdp(text: str, name: str = "<text>", discount: float | None = None) -> POMDP:
    """Parse the text of a .POMDP file.

    Args:
        text: The file's content.
        name: The file's name, for error messages.
        discount: The discount to use if the text has none.

    Returns:
        The model, as from `read_pomdp`.

    Raises:
        PcmetaError: If the text is invalid. The message gives the line.
    """
    check_input(
        len(text) <= MAX_CHARACTERS, f"{name} is over the limit of {MAX_CHARACTERS:,} characters"
    )
    tokens = TokenStream(text.removeprefix("\ufeff"), name)
    preamble = _Preamble(tokens)
    discount = discount if preamble.discount is None else preamble.discount
    if discount is None:
        message = "the file has no 'discount:'; add one, or give it as in FILE.POMDP:gamma=0.95"
        raise tokens.make_error(tokens.peek_token().line, message)
    parser = _EntryParser(tokens, preamble)
    while tokens.peek_token().text:
        parser.parse_entry()
    transitions, observations = parser.build_distributions("T"), parser.build_distributions("O")
    rewards = parser.build_rewards(transitions, observations)
    return POMDP(transitions, observations, rewards, preamble.start, discount)


class _DeclaredSpace(NamedTuple):
    """The states, the actions or the observations, as the preamble declares them."""

    size: int
    indices: dict[str, int]  # by name; empty if the file gives only a count

    def find_index(self, token: Token) -> int | None:
        """Return the index that `token` gives by name or by number, or None if it is neither."""
        index = self.indices.get(token.text, token.integer_value)
        return index if index is not None and index < self.size else None

    def format_index(self, index: int) -> str:
        """Return the quoted name of `index`, or its number if it has no name."""
        return repr(list(self.indices)[index]) if self.indices else str(index)


class _Preamble:
    """The fields before the first T, O or R entry. The constructor consumes them from `tokens`.

    Attributes:
        discount: The discount, or None if the file has none.
        reward_sign: 1 if R entries are rewards, and −1 if they are costs.
        spaces: The actions, the states and the observations, by keyword.
        start: The initial belief.
    """

    def __init__(self, tokens: TokenStream) -> None:
        self._tokens = tokens
        self._start_mode = ""
        self._fields: dict[str, list[Token]] = {}
        while tokens.peek_token().text not in ("", *TABLE_AXES):
            self._read_field()
        for keyword in _REQUIRED_FIELDS:
            if keyword not in self._fields:
                token = tokens.peek_token()
                raise tokens.make_error(token.line, f"'{keyword}:' must come before {token}")
        discount = self._fields.get("discount")
        self.discount = tokens.parse_number(discount[0], "a discount", 0, 1) if discount else None
        self.reward_sign = self._parse_reward_sign()
        self.spaces = {keyword: self._parse_space(keyword) for keyword in _SPACES}
        self._check_size()
        self.start = self._parse_start()

    def parse_index(self, space: str, token: Token) -> int | slice:
        """Convert `token`, which is a name, a number or `*`, to an index into `space`."""
        index = _WILDCARD if token.text == "*" else self.spaces[space].find_index(token)
        if index is None:
            raise self._tokens.make_error(
                token.line,
                f"expected one of the {space} (a declared name, a number below "
                f"{self.spaces[space].size} or *), found {token}",
            )
        return index

    def _read_field(self) -> None:
        """Consume one `keyword: values` field, and store its tokens."""
        tokens = self._tokens
        keyword = tokens.take_token()
        if keyword.text not in _PREAMBLE_FIELDS:
            expected = ", ".join((*_PREAMBLE_FIELDS, *TABLE_AXES))
            raise tokens.make_error(keyword.line, f"expected one of {expected}; found {keyword}")
        if keyword.text in self._fields:
            raise tokens.make_error(keyword.line, f"{keyword} is given twice")
        if keyword.text == "start" and tokens.peek_token().text in _START_MODES:
            self._start_mode = tokens.take_token().text
        tokens.expect_colon(keyword)
        take_value = tokens.take_number if keyword.text == "discount" else tokens.take_token
        values = self._fields[keyword.text] = []
        while not self._is_at_field_end():
            values.append(take_value())
        if not values:
            raise tokens.make_error(keyword.line, f"{keyword} needs a value")
        is_count = keyword.text in _SPACES and NUMBER.fullmatch(values[0].text)
        if len(values) > 1 and (is_count or keyword.text in ("discount", "values")):
            raise tokens.make_error(
                values[1].line, f"{keyword} takes one value, but {values[1]} follows {values[0]}"
            )

    def _is_at_field_end(self) -> bool:
        # Only a colon makes a word a keyword, so an action may be named R, or a state start.
        first, second = self._tokens.peek_token().text, self._tokens.peek_token(1).text
        is_start_with_mode = first == "start" and second in _START_MODES
        return not first or ":" in (first, second) or is_start_with_mode

    def _parse_reward_sign(self) -> float:
        (token,) = self._fields["values"]
        if token.text not in _REWARD_SIGNS:
            message = f"values must be 'reward' or 'cost', not {token}"
            raise self._tokens.make_error(token.line, message)
        return _REWARD_SIGNS[token.text]

    def _parse_space(self, keyword: str) -> _DeclaredSpace:
        values, make_error = self._fields[keyword], self._tokens.make_error
        if NUMBER.fullmatch(values[0].text):
            count = values[0]
            if not count.integer_value:
                message = f"the count of {keyword} must be a positive integer, not {count}"
                raise make_error(count.line, message)
            return _DeclaredSpace(count.integer_value, {})
        indices: dict[str, int] = {}
        for name in values:
            if name.text in _RESERVED_WORDS or NUMBER.fullmatch(name.text):
                message = f"{name} cannot name one of the {keyword}: it is a number or is reserved"
                raise make_error(name.line, message)
            if name.text in indices:
                raise make_error(name.line, f"two {keyword} are named {name}")
            indices[name.text] = len(indices)
        return _DeclaredSpace(len(indices), indices)

    def _check_size(self) -> None:
        """Report a model that is too large at the line that declares its largest space."""
        try:
            check_model_size(*(self.spaces[keyword].size for keyword in _SPACES))
        except PcmetaError as error:
            largest = max(_SPACES, key=lambda keyword: self.spaces[keyword].size)
            raise self._tokens.make_error(self._fields[largest][0].line, str(error)) from None

    def _parse_start(self) -> Float[np.ndarray, " states"]:
        states, values = self.spaces["states"], self._fields.get("start", [])
        if not self._start_mode and [token.text for token in values] in ([], ["uniform"]):
            return np.full(states.size, 1 / states.size)
        is_single_state = len(values) == 1 and states.find_index(values[0]) is not None
        if self._start_mode or is_single_state or not NUMBER.fullmatch(values[0].text):
            return self._parse_start_states(values)
        return self._parse_start_probabilities(values)

    def _parse_start_states(self, values: list[Token]) -> Float[np.ndarray, " states"]:
        """Return the uniform belief over the listed states or, with `exclude`, over the others."""
        is_listed = np.zeros(self.spaces["states"].size, bool)
        for token in values:
            is_listed[self.parse_index("states", token)] = True
        support = ~is_listed if self._start_mode == "exclude" else is_listed
        if not support.any():
            raise self._tokens.make_error(values[0].line, "the start belief excludes every state")
        return support / support.sum()

    def _parse_start_probabilities(self, values: list[Token]) -> Float[np.ndarray, " states"]:
        tokens, line, state_count = self._tokens, values[0].line, self.spaces["states"].size
        if len(values) != state_count:
            raise tokens.make_error(
                line,
                f"start needs one state or {state_count} probabilities, found {len(values)} values",
            )
        start = np.array([_parse_probability(tokens, token, "a probability") for token in values])
        if find_unnormalized_row(start) is not None:
            raise tokens.make_error(line, f"the start belief sums to {start.sum():.8g}, not 1")
        return start


class _EntryValues(NamedTuple):
    """The number, row or matrix of one entry, and the line on which each of its rows begins."""

    values: np.ndarray | sparse.coo_array | float
    lines: np.ndarray | int


class _EntryParser:
    """Parses the T, O and R entries that follow `preamble`, and accumulates the three arrays."""

    def __init__(self, tokens: TokenStream, preamble: _Preamble) -> None:
        self._tokens = tokens
        self._preamble = preamble
        self._tables = {
            table: WildcardArray(tuple(preamble.spaces[axis].size for axis in axes))
            for table, axes in TABLE_AXES.items()
        }
        # The last line that assigned to each row of T and of O, or 0 if none did.
        self._last_lines = {table: WildcardArray(self._tables[table].shape[:2]) for table in "TO"}
        self._stored_value_count = 0

    def parse_entry(self) -> None:
        """Consume one entry, and assign its values."""
        tokens = self._tokens
        keyword = tokens.take_token()
        table = keyword.text
        if table not in TABLE_AXES:
            hint = " (one number too many?)" if NUMBER.fullmatch(table) else ""
            message = f"expected a T, O or R entry, found {keyword}{hint}"
            raise tokens.make_error(keyword.line, message)
        tokens.expect_colon(keyword)
        axes = TABLE_AXES[table]
        index = [self._read_index(axes[0])]
        while len(index) < len(axes) and tokens.accept_token(":"):
            index.append(self._read_index(axes[len(index)]))
        shape = self._tables[table].shape[len(index) :]
        if len(shape) > 2:
            raise tokens.make_error(keyword.line, "an R entry needs an action and a state at least")
        values, lines = self._read_values(table, shape)
        if table != "R":
            self._last_lines[table].assign_values(index[:2], lines)
        self._stored_value_count += self._tables[table].assign_values(index, values)
        if self._stored_value_count > MAX_STORED_VALUES:
            message = f"the entries set over {MAX_STORED_VALUES:,} values in total"
            raise tokens.make_error(keyword.line, message)

    def build_distributions(self, table: str) -> sparse.coo_array:
        """Return `table`, T or O. A row with a wrong sum is reported at its last assignment."""
        rows = as_sparse_array(self._tables[table].to_sparse(table), table, TABLE_AXES[table])
        if (row := find_unnormalized_row(rows)) is None:
            return rows
        tokens, spaces = self._tokens, self._preamble.spaces
        action = spaces["actions"].format_index(row[0])
        state = spaces["states"].format_index(row[1])
        description = f"the {table} row of action {action} and state {state}"
        (line,) = self._last_lines[table].get_values([np.array([index]) for index in row])
        if line:
            message = f"{description} sums to {sum_rows(rows)[row]:.8g}, not 1"
            raise tokens.make_error(int(line), message)
        raise tokens.make_error(tokens.peek_token().line, f"the file ends without {description}")

    def build_rewards(
        self, transitions: sparse.coo_array, observations: sparse.coo_array
    ) -> sparse.coo_array:
        """Return R. A large model keeps only the outcomes that T and O make possible."""
        table = self._tables["R"]
        shape = table.broadcast_shape
        if uses_dense_digest(*observations.shape):
            flat_indices = np.arange(math.prod(shape))
        else:
            possible = OutcomeList.from_tables(transitions, observations).reward_indices
            flat_indices = np.unique(np.ravel_multi_index(possible, shape, mode="clip"))
        indices = np.unravel_index(flat_indices, shape)
        rewards = self._preamble.reward_sign * table.get_values(indices)
        return sparse.coo_array((rewards, indices), shape)

    def _read_index(self, space: str) -> int | slice:
        """Consume a name, a number or `*`. A value may follow without white space, as in `*-1`."""
        token = self._tokens.take_token()
        is_valid = self._preamble.spaces[space].find_index(token) is not None
        if not is_valid and not NUMBER.fullmatch(token.text):
            token = self._tokens.split_word(token)
        return self._preamble.parse_index(space, token)

    def _read_values(self, table: str, shape: tuple[int, ...]) -> _EntryValues:
        """Consume a number, a row or a matrix of `shape`, or a keyword that abbreviates one."""
        tokens = self._tokens
        line = tokens.peek_token().line
        if table != "R" and shape and tokens.accept_token("uniform"):
            return _EntryValues(1 / shape[-1], line)
        if table == "T" and len(shape) == 2 and tokens.accept_token("identity"):
            return _EntryValues(sparse.eye_array(shape[0], format="coo"), line)
        if table == "T" and len(shape) == 1 and tokens.accept_token("reset"):
            return _EntryValues(self._preamble.start, line)
        parse_value = _parse_reward if table == "R" else _parse_probability
        description = "a reward" if table == "R" else "a probability"
        if not shape:
            tokens.accept_token(":")  # POMDPFiles.jl writes a colon before the value
            return _EntryValues(parse_value(tokens, tokens.take_number(), description), line)
        value_count, values, lines = math.prod(shape), array("d"), []
        description = f"{description} (one of {value_count:,} from line {line})"
        for position in range(value_count):
            token = tokens.take_number()
            values.append(parse_value(tokens, token, description))
            if position % shape[-1] == 0:
                lines.append(token.line)
        return _EntryValues(np.reshape(values, shape), np.array(lines) if len(shape) == 2 else line)


def _parse_probability(tokens: TokenStream, token: Token, description: str) -> float:
    return tokens.parse_number(token, description, 0, 1, tolerance=SUM_TOLERANCE)


def _parse_reward(tokens: TokenStream, token: Token, description: str) -> float:
    return tokens.parse_number(token, description, -MAX_REWARD, MAX_REWARD)
