"""The script behind `make gpu-check` fails when it should. `--rehearse` runs the whole of it."""

import json
import os
import sys

import gpu_check
import pytest

PASSES = "import pytest\ndef test_kernel(): pass\npytestmark = pytest.mark.gpu\n"
SKIPS = PASSES + "def test_other(): pytest.skip('no GPU')\n"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    return gpu_check.Check("cuda", tmp_path, 120)


@pytest.mark.parametrize(
    ("source", "problem"),
    [(PASSES, None), (SKIPS, "skipped 1 of 2 tests"), ("def test_cpu(): pass", "status 5")],
)
def test_only_a_run_in_which_every_gpu_test_ran_passes(check, tmp_path, source, problem):
    (tmp_path / "test_planted.py").write_text(source)
    step = check.test("tests", [tmp_path / "test_planted.py"])
    assert check.report(tmp_path) is (problem is None)
    assert (problem or "None") in str(step.problem)
    assert (
        json.loads((tmp_path / "summary.json").read_text())["steps"][0]["problem"] == step.problem
    )


def test_a_step_is_stopped_at_the_deadline(tmp_path):
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert gpu_check.Check("cuda", tmp_path, 0.1).run("slow", command).problem == "ran out of time"


@pytest.mark.parametrize("sees_overrun", [True, False])
def test_the_sanitizer_must_prove_itself_and_its_findings_fail_the_check(
    check, tmp_path, monkeypatch, sees_overrun
):
    fake = tmp_path / "compute-sanitizer"
    finding = "Invalid __global__ write" if sees_overrun else "Device not supported"
    fake.write_text(f'#!/bin/sh\necho "{finding} $1 $PYTORCH_NO_CUDA_MEMORY_CACHING"\nexit 1\n')
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    check.sanitize([])
    planted, *tools = check.steps
    assert (planted.problem is None) is sees_overrun
    expected = [f"{finding} --tool={tool} 1\n" for tool in gpu_check.SANITIZER_TOOLS]
    assert sorted(step.output for step in tools) == (expected if sees_overrun else [])
    assert not check.report(tmp_path)


def test_the_kernel_tests_are_found():
    names = {path.name for path in gpu_check.kernel_tests(gpu_check.ROOT / "tests")}
    assert {"test_runtime.py", "test_pipeline.py"} <= names
    assert "test_diagnosis.py" not in names


def test_only_racecheck_leaves_out_the_largest_inputs(check, tmp_path):
    planted = tmp_path / "test_planted.py"
    planted.write_text(PASSES + "def test_runs_at_full_size(): pass\n")
    assert [check.test(tool, [planted]).tests for tool in ("memcheck", "racecheck")] == [2, 1]
