"""The rules of tests/conftest.py, tried on a small suite of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest

def test_skips(): pytest.skip("offline")

@pytest.mark.gpu
def test_needs_a_gpu(): pytest.skip("no GPU")

@pytest.mark.full
def test_long(): pass
"""


@pytest.mark.parametrize(
    ("ci", "options", "summary"),
    [
        ("", ["--full"], "1 passed, 3 skipped"),
        ("true", ["-p", "xdist.plugin", "-n", "1"], "1 failed, 1 skipped, 1 error"),
    ],
)
def test_skips_fail_only_in_ci_and_long_tests_run_only_on_request(ci, options, summary, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n  gpu\n  full\n")
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')\n")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options],
        cwd=tmp_path,
        env=os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines()[-1].startswith(summary + " in "), done.stdout
