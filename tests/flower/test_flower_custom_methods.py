"""The guide's methods, and the baselines on the same interface, on an in-process Flower grid."""

import re

import pytest
from support.commands import ROOT
from support.datasets import TOY

pytest.importorskip("flwr")
from support.flower_federation import InProcessGrid, assert_matches_simulator, create_bundles

PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"method.name": "scaffold", "federation.participation": 0.7},
        {"method.name": "icarl", "phases.Summer.permutation": 1},
        {"method.name": "target", "method.batches": 1},
        {"method.name": "guide.py:Calibrated", "server.aggregation": "guide.py:Krum"},
        {"method.name": "guide.py:Adapters"},
        {"method.name": "guide.py:TopK"},
    ],
    ids=str,
)
def test_run_matches_the_simulator(tmp_path, monkeypatch, changes):
    monkeypatch.chdir(tmp_path)
    code = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
    (tmp_path / "guide.py").write_text(code, encoding="utf-8")
    settings = TOY | {"federation.max_samples": 32} | changes
    InProcessGrid(create_bundles(tmp_path / "out", settings)).run_federation()
    assert_matches_simulator(tmp_path / "out", settings)
