"""`seasonfl report` starts without torch, whose import takes longer than a small report."""

import shutil

from support.commands import ROOT, run_python

SCRIPT = """
import sys
from seasonfl.cli.commands import main

main()
assert "torch" not in sys.modules
"""


def test_report_command_does_not_import_torch(tmp_path):
    (tmp_path / "metrics").mkdir()
    shutil.copy(ROOT / "results/reference/metrics/case2_fedavg.json", tmp_path / "metrics")
    result = run_python("-c", SCRIPT, "report", tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "report.pdf").is_file()
