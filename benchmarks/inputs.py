"""Synthetic benchmark inputs of any size."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from PIL import Image

CLASS_COUNT = 10
IMAGE_SIZE = 24
COLUMN_COUNT = 30
_START = np.datetime64("2026-01-01", "s")
_DAY_SECONDS = 86_400


def write_data(directory: Path, row_count: int) -> None:
    """Write `row_count` images and rows of table.csv, and other tables of about a sixth as many."""
    rng = np.random.default_rng(0)
    y = rng.integers(CLASS_COUNT, size=row_count)
    patterns = rng.integers(0, 40, (CLASS_COUNT, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    x = patterns[y] + rng.integers(0, 200, (row_count, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    np.savez(directory / "images.npz", x=x, y=y)
    with zipfile.ZipFile(directory / "images.zip", "w") as archive:
        for number, (image, label) in enumerate(zip(x, y, strict=True)):
            Image.fromarray(image).save(file := io.BytesIO(), "PNG", compress_level=1)
            archive.writestr(f"{label}/{number}.png", file.getvalue())
    write_table(directory / "table.csv", row_count)
    stream_row_count = row_count // 6
    write_table(directory / "stream.csv", stream_row_count, client_count=3, class_count=2)
    _write_reviews(directory / "reviews.csv", stream_row_count)
    for name, day_count in (("sales", 90), ("more-sales", 120)):
        _write_sales(directory / f"{name}.csv", stream_row_count // 300, day_count)


def write_table(
    path: Path,
    row_count: int,
    client_count: int = 10,
    class_count: int = CLASS_COUNT,
    time_format: str = "%Y-%m-%d %H:%M:%S",
) -> None:
    """Write 30 numbers, a label, a site and a distinct time for each row. The times span 150 days.

    Only the sites depend on `client_count`.
    """
    rng = np.random.default_rng(0)
    x = rng.standard_normal((COLUMN_COUNT, row_count)).round(3)
    scores = x[:class_count] * (1 + x[-class_count:] / 2) + rng.normal(
        0, 0.3, x[:class_count].shape
    )
    columns = {f"x{index}": values for index, values in enumerate(x)}
    columns["label"] = scores.argmax(0)
    columns["site"] = rng.integers(client_count, size=row_count)
    columns["date"] = _START + np.arange(row_count) * 150 * _DAY_SECONDS // row_count
    _write_csv(path, columns, timestamp_format=time_format)


def _write_reviews(path: Path, row_count: int) -> None:
    """Write texts of 12 words over 90 days, whose label shifts the choice of words."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(word) for word in rng.choice(list("aeiouklmnrst"), (2000, 6))])
    labels = rng.integers(2, size=row_count)
    indices = rng.integers(1500, size=(row_count, 12)) + 500 * labels[:, None]
    columns = {
        "review": np.array([" ".join(text) for text in words[indices]]),
        "label": labels,
        "site": rng.integers(3, size=row_count),
        "date": _START + np.arange(row_count) * 90 * _DAY_SECONDS // row_count,
    }
    _write_csv(path, columns)


def _write_sales(path: Path, series_count: int, day_count: int) -> None:
    """Write daily series with a weekly cycle. A larger `day_count` only appends rows."""
    days, items = np.divmod(np.arange(day_count * series_count), series_count)
    noise = np.random.default_rng(0).normal(0, 3, len(days))
    columns = {
        "label": ((1 + items) * (50 + 10 * np.sin(days * 2 * np.pi / 7) + noise)).round(1),
        "site": items % 3,
        "item": items,
        "date": _START + days * _DAY_SECONDS,
    }
    _write_csv(path, columns)


def _write_csv(path: Path, columns: dict[str, np.ndarray], **options: Any) -> None:
    duckdb.register("generated", columns).table("generated").write_csv(str(path), **options)


def write_metrics(
    source: Path, target: Path, arm_count: int, seed_count: int, cycle_count: int
) -> None:
    """Write a larger metrics file to `target` by repeating the single run in `source`."""
    metrics = json.loads(source.read_bytes())
    [arm] = metrics["arms"].values()
    [run] = arm["runs"]
    extended_run = run | {
        key: value * cycle_count for key, value in run.items() if isinstance(value, list)
    }
    runs = [extended_run | {"seed": seed} for seed in range(seed_count)]
    metrics["arms"] = {
        f"arm{i}": arm | {"label": f"Arm {i}", "runs": runs} for i in range(arm_count)
    }
    target.parent.mkdir(parents=True)
    target.write_text(json.dumps(metrics))
