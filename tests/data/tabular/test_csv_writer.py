"""The CSV writer, against Python's."""

import csv
import io

import numpy as np
import pyarrow as pa

from seasonfl.data.tabular import csv_writer
from seasonfl.utils.csv_cells import escape_formula


def test_text_equals_the_csv_module_with_escaped_formulas(monkeypatch):
    monkeypatch.setattr(csv_writer, "_BLOCK_ROWS", 7)
    rng = np.random.default_rng(0)
    alphabets = ["12", "-12", '-+=@1.,"e \t\n\ré\u3000', "-1A"]
    columns = {
        f"={alphabet}": [
            "".join(rng.choice(list(alphabet), size)) for size in rng.integers(4, size=300)
        ]
        for alphabet in alphabets
    }
    expected = io.StringIO()
    rows = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(expected).writerows(map(escape_formula, row) for row in rows)
    arrays = {name: pa.chunked_array([cells[:10], cells[10:]]) for name, cells in columns.items()}
    for source in (columns, arrays):
        assert csv_writer.format_csv(source).decode() == expected.getvalue()


def test_numbers_round_trip_and_missing_values_are_empty():
    columns = {
        "time": [None, None, None],
        "class": ["a", None, "b"],
        "value": np.array([-1 / 3, np.nan, 1e-20]),
        "count": [1, 2, float("nan")],
    }
    assert csv_writer.format_csv(columns).decode().split() == [
        "time,class,value,count",
        ",a,-0.3333333333333333,1",
        ",,,2",
        ",b,1e-20,",
    ]
