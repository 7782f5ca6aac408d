"""The parser of the .POMDP format."""

import itertools
import random
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from pcmeta.errors import PcmetaError
from pcmeta.pomdp import reader
from pcmeta.pomdp.entries import WildcardArray
from pcmeta.pomdp.planning import plan_endless
from pcmeta.pomdp.reader import parse_pomdp, read_pomdp
from tests.pomdp.random_models import sample_model, to_dense_arrays

PUMP = """\
discount: 0.9
values: cost
states: sound worn
actions: run mend
observations: quiet loud
start: 0.75 0.25
T: run
0.8 0.2
0 1
T: mend : * reset
O: * : sound 0.9 0.1
O: * : worn : loud 1
R: run : worn : * : * 4
R: mend : * : * : * 2.5
"""


def serialize_model(model, omitted_axis_count, rng):
    """Format `model` in a random style, omitting `omitted_axis_count` indices from each entry."""
    actions, states, observations = model.observations.shape
    sizes = {"actions": actions, "states": states, "observations": observations}
    is_named = {axis: rng.random() < 0.5 for axis in sizes}
    values = rng.choice(["reward", "cost"])

    def format_index(axis, index):
        return f"{axis[0]}-{index}" if is_named[axis] and rng.random() < 0.8 else str(index)

    def format_numbers(array):
        style = rng.choice(["{:.17g}", "{:+.16e}", "{:.16E}"])
        return rng.choice([" ", "\n", "\t", " # T: 0\n"]).join(map(style.format, np.ravel(array)))

    lines = [f"discount: {model.discount}", f"values : {values}"]
    for axis, size in sizes.items():
        names = " ".join(f"{axis[0]}-{index}" for index in range(size))
        lines.append(f"{axis}:{names if is_named[axis] else size}")
    rng.shuffle(lines)
    lines.append(f"start: {format_numbers(model.start)}")
    transitions, observation_table, rewards = to_dense_arrays(model)
    for table, array, axes in (
        ("T", transitions, ["actions", "states", "states"]),
        ("O", observation_table, ["actions", "states", "observations"]),
        ("R", -rewards if values == "cost" else rewards, ["actions", "states", *list(sizes)[1:]]),
    ):
        indexed_axes = axes[: len(axes) - omitted_axis_count]
        lines.append(f"{table}{': *' * len(axes)} 0.125")  # every later entry overwrites this
        varies = [np.ptp(array, axis=position).any() for position in range(len(indexed_axes))]
        for index in np.ndindex(array.shape[: len(indexed_axes)]):
            words = [
                format_index(axis, index[position]) if varies[position] else "*"
                for position, axis in enumerate(indexed_axes)
            ]
            prefix = rng.choice([":", " : ", "\n:"]).join([table, *words])
            lines.append(f"{prefix} {format_numbers(array[index])}")
    return rng.choice(["\n", " ", "\r\n"]).join(lines)


@pytest.mark.parametrize("omitted_axis_count", [0, 1, 2], ids=["entries", "rows", "matrices"])
def test_random_models_round_trip(omitted_axis_count):
    for seed in range(60):
        rng = random.Random(seed)
        model = sample_model(seed, *(rng.randint(1, 4) for _ in range(3)))
        text = serialize_model(model, omitted_axis_count, rng)
        parsed = parse_pomdp(text, "random")
        np.testing.assert_equal(to_dense_arrays(parsed), to_dense_arrays(model))
        np.testing.assert_array_equal(parsed.start, model.start)
        assert parsed.discount == model.discount


def test_costs_are_negated_and_wildcard_reward_axes_have_size_one():
    assert parse_pomdp(PUMP).rewards.toarray().tolist() == [[[[0]], [[-4]]], [[[-2.5]], [[-2.5]]]]


@pytest.mark.parametrize(
    ("entry", "mend_transitions"),
    [
        ("T: mend : * reset", [[0.75, 0.25], [0.75, 0.25]]),
        ("T: mend identity", [[1, 0], [0, 1]]),
        ("T: mend identity T: mend : 0 : 0 : 0 T: mend : 0 : 1 : 1", [[0, 1], [0, 1]]),
        ("T: mend uniform", [[0.5, 0.5], [0.5, 0.5]]),
        ("T: 1 identity T: 1 : worn uniform", [[1, 0], [0.5, 0.5]]),
        ("T: mend .333333 .666666 1. 0", [[1 / 3, 2 / 3], [1, 0]]),
    ],
)
def test_keyword_shorthands(entry, mend_transitions):
    model = parse_pomdp(f"{PUMP} {entry} O: run uniform O: mend : worn uniform")
    np.testing.assert_allclose(model.transitions.toarray()[1], mend_transitions, atol=1e-15)
    assert model.observations.toarray().tolist() == [[[0.5, 0.5]] * 2, [[0.9, 0.1], [0.5, 0.5]]]


@pytest.mark.parametrize(
    ("start", "support"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: R", [0, 0, 1]),
        ("start: 1", [0, 1, 0]),
        ("start: 1 0 0", [1, 0, 0]),
        ("start include: start 2", [1, 0, 1]),
        ("start: T R", [0, 1, 1]),
        ("start exclude: T", [1, 0, 1]),
    ],
)
def test_start_beliefs_over_states_named_like_keywords(start, support):
    text = f"discount: 1 values: reward actions: 1 observations: 1 states: start T R {start}"
    model = parse_pomdp(f"{text} T: * identity O: * uniform")
    np.testing.assert_allclose(model.start, np.array(support) / sum(support))


@pytest.mark.parametrize(
    "content",
    [
        PUMP.replace("\n", "\r\n").encode(),
        PUMP.replace("\n", "\r").encode(),
        PUMP.encode("utf-8-sig"),
        PUMP.replace(" ", "\t").rstrip().encode(),
        PUMP.replace("\n", "# насос 水泵 \u2028 \x85 \f T: 1\n").encode(),
        PUMP.replace("\n", " # usé\n").encode("cp1252"),
    ],
    ids=["crlf", "cr", "bom", "tabs", "scripts", "cp1252"],
)
def test_encodings_and_line_endings_give_the_same_model(content, tmp_path):
    (tmp_path / "pump.POMDP").write_bytes(content)
    assert read_pomdp(tmp_path / "pump.POMDP").digest == parse_pomdp(PUMP).digest


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("0.9\nvalues", "1.5\nvalues", 1, "a discount must be from 0 to 1"),
        ("0.9\nvalues", "0,9\nvalues", 1, "expected a discount, found '0,9'"),
        ("discount", "discounts", 1, "found 'discounts'"),
        ("values: cost", "values cost", 2, "takes one value"),
        ("values: cost", "values: prices", 2, "'reward' or 'cost'"),
        ("values: cost", "discount: 1", 2, "given twice"),
        ("values: cost", "", 7, "'values:' must come before 'T'"),
        ("sound worn\n", "sound sound\n", 3, "two states are named 'sound'"),
        ("sound worn\n", "sound 7\n", 3, "'7' cannot name"),
        ("sound worn\n", "0\n", 3, "count of states must be a positive integer"),
        ("sound worn\n", "\n", 3, "'states' needs a value"),
        ("0.75 0.25", "0.75 0.5", 6, "sums to 1.25"),
        ("0.75 0.25", "0.5 0.25 0.25", 6, "2 probabilities, found 3"),
        ("start: 0.75 0.25", "start: new", 6, "found 'new'"),
        ("start: 0.75 0.25", "start exclude: 0 1", 6, "excludes every state"),
        ("start: 0.75 0.25", "start exclude: uniform", 6, "found 'uniform'"),
        ("T: run", "T: walk", 7, "one of the actions .* found 'walk'"),
        ("T: run", "T: 2", 7, "a number below 2"),
        ("0.8 0.2", "-0.8 0.2", 8, "must be from 0 to 1"),
        ("0 1\n", "0 0.9999\n", 9, "action 'run' and state 'worn' sums to 0.9999"),
        ("0 1\n", "0 1 0\n", 9, "one number too many"),
        ("0 1\n", "0\n", 10, r"one of 4 from line 8\), found 'T'"),
        ("O: * : sound", "O * : sound", 11, "expected ':' after 'O'"),
        ("O: * : worn : loud 1", "", 14, "ends without the O row of action 'run' and state 'worn'"),
        ("* 4", "* nan", 13, "expected a reward"),
        ("* 4", "* 1e999", 13, "a reward must be from"),
        ("R: run : worn : * : *", "R: run", 13, "needs an action and a state"),
        ("* 4", "* - -4", 13, "expected a reward, found '--'"),
        ("* 4", "* -", 13, "expected a reward, found '-R'"),
        ("0.8 0.2", "- 0.8 0.2", 8, "must be from 0 to 1"),
        (" 2.5", "", 14, "found the end of the file"),
    ],
)
def test_syntax_errors_report_line_and_cause(old, new, line, message):
    with pytest.raises(PcmetaError, match=rf"^pump, line {line}: .*{message}"):
        parse_pomdp(PUMP.replace(old, new), "pump")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("R: 0 : 0 : * : * - 1", [-1, -1]),
        ("R: 0 : 0 : * : * + 1.5", [1.5, 1.5]),
        ("R: 0 : 0 : * : * - # a comment\n 1e-1", [-0.1, -0.1]),
        ("R:0:0:*:*-1", [-1, -1]),
        ("R:0:0:*:*2", [2, 2]),
        ("R:0:0:*:1-2", [0, -2]),
        ("R:0:0:*:1- 2", [0, -2]),
        ("R:0:0:*:o-1+2", [2, 0]),
        ("R:0:0:*:o-1 - 2", [-2, 0]),
        ("R:0:0:*:- - 2", [0, -2]),
        ("R: 0 : 0 : * - 1 + 2", [-1, 2]),
        ("R: 0 : 0 1e+1-2e-1", [10, -0.2]),
    ],
)
def test_signs_and_wildcards_are_separate_tokens(entry, expected):
    preamble = "discount: + 0.5 values: reward states: 1 actions: 1 observations: o-1 -"
    model = parse_pomdp(f"{preamble} T: * identity O: * uniform {entry}")
    assert to_dense_arrays(model)[2].ravel().tolist() == expected
    assert model.discount == 0.5


def test_discount_argument_is_used_only_if_the_file_has_none():
    text_without_discount = PUMP.replace("discount: 0.9\nvalues: cost", "values: costs")
    assert (
        parse_pomdp(text_without_discount, discount=0.9).digest
        == parse_pomdp(PUMP, discount=0.5).digest
    )
    with pytest.raises(PcmetaError, match=r"no 'discount:'.*gamma="):
        parse_pomdp(text_without_discount)


def test_sum_tolerance_grows_with_the_number_of_nonzeros():
    prefix = "discount: 1 values: reward actions: 1 observations: 1 states: 300"
    tail = "T: * identity O: * uniform"
    rounded = parse_pomdp(f"{prefix} start: {'0.003333 ' * 300} {tail}")
    np.testing.assert_allclose(rounded.start, 1 / 300)
    with pytest.raises(PcmetaError, match=r"sums to 0\.9999,"):
        parse_pomdp(f"{prefix} start: 0.9999 {'0 ' * 299} {tail}")


@pytest.mark.parametrize("seed", range(20))
def test_entries_overwrite_as_in_a_dense_array(seed):
    rng, shape = np.random.default_rng(seed), (2, 3, 4)
    entries, expected = WildcardArray(shape), np.zeros(shape)
    for _ in range(12):
        indexed_axes = shape[: rng.integers(1, 4)]
        index = [
            slice(None) if rng.random() < 0.3 else int(rng.integers(size)) for size in indexed_axes
        ]
        values = rng.choice([0.0, 1.0, 2.0], shape[len(index) :])
        expected[tuple(index)] = values
        entries.assign_values(index, values if values.ndim else float(values))
    np.testing.assert_array_equal(entries.to_sparse("T").toarray(), expected)


def test_a_large_file_is_read_without_dense_arrays():
    text = """discount: 0.9 values: cost states: 5000 actions: 2 observations: 5000
    T: * identity  T: 1 : * : * 0  T: 1 : * : 7 1  O: * : * : 3 1
    R: * : * : * : * 1  R: 1 : 4 : 7 : * 5  R: * : 9 : * : 3 2  R: 0 : 0 : 0 : 0 8"""
    tracemalloc.start()
    try:
        costs = -parse_pomdp(text).dynamics().expected_reward
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()
    expected = np.ones((2, 5000))
    expected[1, 4], expected[:, 9] = 5, 2
    np.testing.assert_array_equal(costs, expected)
    with pytest.raises(PcmetaError, match="50,000,000 non-zero entries of T is over"):
        parse_pomdp(f"{text} T: * uniform")


def test_error_names_the_missing_file(tmp_path):
    with pytest.raises(PcmetaError, match=r"cannot read .*absent"):
        read_pomdp(tmp_path / "absent")


@pytest.mark.parametrize("states", [10_001, 10**30])
def test_large_declaration_is_rejected_before_allocation(states):
    tracemalloc.start()
    try:
        with pytest.raises(PcmetaError, match=r"line 3: the model is too large.* 10,000$"):
            parse_pomdp(PUMP.replace("sound worn\n", f"{states}\n"))
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", ["MAX_STORED_VALUES", "MAX_CHARACTERS"])
def test_parser_limits_are_enforced(limit, monkeypatch):
    monkeypatch.setattr(reader, limit, 10)
    with pytest.raises(PcmetaError, match=r"over (the limit of )?10 "):
        parse_pomdp(PUMP)


def test_fuzzed_files_parse_or_raise_a_one_line_error():
    rng = random.Random(0)
    invalid_tokens = [
        ":",
        "*",
        "#",
        "\n",
        "\0",
        "\ufffd",
        "²",
        "٣",
        "-1",
        "1e400",
        "9" * 5000,
        "include",
    ]
    errors = []
    for seed, omitted_axis_count in itertools.product(range(8), range(3)):
        text = serialize_model(sample_model(seed), omitted_axis_count, rng) if seed else PUMP
        for _ in range(100):
            tokens = re.findall(r"\s+|:|[^\s:]+", text)
            for _ in range(rng.randint(1, 3)):
                position = rng.randrange(min(len(tokens), rng.choice([40, 4000])) + 1)
                inserted = rng.choices(
                    [*invalid_tokens, *tokens[:40], "uniform", "reset"], k=rng.randint(0, 2)
                )
                tokens[position : position + rng.choice([0, 1, 1, 2, 5, 4000])] = inserted
            try:
                parse_pomdp("".join(tokens), "fuzzed")
            except PcmetaError as error:
                errors.append(str(error))
    assert len(errors) > 1200
    assert [error for error in errors if not re.fullmatch(r"fuzzed, line \d+: .+", error)] == []


def test_documented_example_has_the_documented_value():
    page = (Path(__file__).parents[2] / "docs" / "pomdp-files.md").read_text(encoding="utf-8")
    text, documented_value = re.search(r"```pomdp\n(.*?)```.*?is (\S+\d)", page, re.DOTALL).groups()
    model = parse_pomdp(text)
    bounds = plan_endless(model.dynamics(False), model.start, model.discount)
    assert bounds == pytest.approx((float(documented_value.replace("−", "-")),) * 2, abs=1e-4)
