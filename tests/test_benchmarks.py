"""The device benchmark runs on any back end, and its results merge."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "benchmarks" / "devices.py"


def test_devices_reports_and_merges(tmp_path):
    def run(*options):
        subprocess.run([sys.executable, SCRIPT, *options], cwd=tmp_path, check=True, timeout=600)

    run("--sizes", "40", "--json", "one.json")
    run("--merge", "one.json", "one.json")
    one, both = (json.loads((tmp_path / name).read_text()) for name in ("one.json", "devices.json"))
    assert both == one + one
    narrow = [row["error"] for row in one if row["dtype"] == "float32"]
    assert len(narrow) >= 3
    assert all(0 < error < 1e-3 for error in narrow)
    assert (tmp_path / "devices.png").stat().st_size > 10_000
