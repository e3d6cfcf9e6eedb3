"""Installs gputok as users do, and runs it outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import gputok
from support import oracles

ROOT = Path(__file__).parents[1]
CASE = oracles.case("tiny-gpt2")
DOCUMENTS = ["the first document", "héllo 中文"]

# The quick test builds without optimising, which takes a fraction of the time.
QUICKLY = ["--no-build-isolation", "--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"]


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def sdist(folder):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


def install(folder, source, *options, borrow=True, **environment):
    """Gives the new environment's bin folder. `borrow` lends it this one's dependencies."""
    venv.create(folder / "env", with_pip=not borrow)
    scripts = folder / "env" / "bin"
    if borrow:
        # A plain path does not bring this environment's own editable gputok along.
        packages = next(folder.glob("env/lib/*/site-packages"))
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        options = ("--no-deps", "--ignore-installed", *options)
    run(scripts / "python", "-m", "pip", "install", *options, source, cwd=folder, **environment)
    return scripts


def encode(scripts, folder, *options):
    gputok.load(CASE.definition).save(folder / "t.json")
    (folder / "in.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in DOCUMENTS))
    shutil.rmtree(folder / "out", ignore_errors=True)
    arguments = ["in.jsonl", "-t", "t.json", "-o", "out/", "--eos", "<|endoftext|>", *options]
    done = run(scripts / "gputok", "encode", *arguments, cwd=folder)
    end = gputok.load(CASE.definition).special_tokens["<|endoftext|>"]
    (part,) = (folder / "out").glob("*.bin")
    expected = [id_ for ids in CASE.encode(DOCUMENTS) for id_ in (*ids, end)]
    assert np.fromfile(part, np.uint16).tolist() == expected
    return done


def test_an_sdist_installs_with_its_kernels_and_data(tmp_path):
    scripts = install(tmp_path, sdist(tmp_path), *QUICKLY)
    encode(scripts, tmp_path, "--device", "cpu")
    encode(scripts, tmp_path, "--device", "emulator")
    # In the checkout, Python finds the source and no extension.
    script = "import sys, gputok; print(gputok.load(sys.argv[1]).encode_batch(['a']).backend)"
    done = run(scripts / "python", "-c", script, tmp_path / "t.json", cwd=ROOT)
    assert done.stdout == "reference\n"
    assert "imported from its source folder" in done.stderr


def test_without_a_compiler_the_reference_runs(tmp_path):
    scripts = install(tmp_path, sdist(tmp_path), *QUICKLY, CXX="/bin/false")
    assert "installed without a C++ compiler" in " ".join(encode(scripts, tmp_path).stderr.split())


@pytest.mark.full
@pytest.mark.parametrize("make", [wheel, sdist, git_url])
def test_a_plain_install_brings_all_that_it_needs(tmp_path, make):
    encode(install(tmp_path, make(tmp_path), borrow=False), tmp_path, "--device", "cpu")
