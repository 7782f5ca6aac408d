"""The CSV writer matches pandas, and escapes spreadsheet formulas."""

import numpy as np
import pandas as pd
import pytest

from pcmeta.utils.csv_files import write_csv


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_formulas_are_escaped_and_numbers_are_not(tmp_path, dtype):
    names = pd.Series(["=1+1", "@x", "+a", "-2+3", "\t=a", "-1e-3", "a=b", None], dtype=dtype)
    mixed = pd.Series([-1, "=a", None, 2, -0.5, True, "-", "-7"], dtype=object)
    table = pd.DataFrame({"=task": names, "return": -1.5, "mixed": mixed}).set_axis([0] * 8)
    original = table.copy()
    write_csv(table, tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text().splitlines() == [
        "'=task,return,mixed",
        "'=1+1,-1.5,-1",
        "'@x,-1.5,'=a",
        "'+a,-1.5,",
        "'-2+3,-1.5,2",
        "'\t=a,-1.5,-0.5",
        "-1e-3,-1.5,True",
        "a=b,-1.5,-",
        ",-1.5,-7",
    ]
    pd.testing.assert_frame_equal(table, original)


@pytest.mark.parametrize("columns", [slice(None), ["float64"]], ids=["all", "one"])
@pytest.mark.parametrize("row_count", [0, 4100], ids=["empty", "two chunks"])
def test_the_default_format_equals_pandas(tmp_path, columns, row_count):
    floats = [0.1, 1 / 3, -0.0, 1e-7, 1e6, 1e16, 1e22, np.nan, np.inf, -np.inf]
    table = pd.DataFrame(
        {
            "float64": floats,
            "float32": np.float32(floats),
            "int": 2**60 + np.arange(10),
            "bool": np.arange(10) < 5,
            "nullable": pd.array([1, None] * 5, "Int64"),
            "text, quoted": ["nan", "a,b", 'a"b', "a\nb", "", None, "γ", " a ", "007", "a"],
        }
    ).iloc[np.arange(row_count) % 10, :]
    table = table.loc[:, columns]
    write_csv(table, tmp_path / "actual.csv")
    table.to_csv(tmp_path / "expected.csv", index=False)
    assert (tmp_path / "actual.csv").read_bytes() == (tmp_path / "expected.csv").read_bytes()


def test_floats_can_be_rounded_and_text_quoted(tmp_path):
    floats = [1 / 3, np.nan]
    table = pd.DataFrame({"name": ["007", "=a"], "float64": floats, "float32": np.float32(floats)})
    write_csv(table, tmp_path / "table.csv", round_floats=True, quote_text=True)
    assert (tmp_path / "table.csv").read_text().splitlines() == [
        "name,float64,float32",
        '"007",0.33333333333333,0.333333343',
        '"\'=a",,',
    ]
