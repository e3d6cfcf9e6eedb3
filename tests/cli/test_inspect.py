import json

import numpy as np
import pytest

import gputok
from support import oracles
from support.commands import run


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR", "TERM"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "t.json").write_text(oracles.case("tiny-gpt2").json, "utf-8")
    (tmp_path / "ranks").write_bytes(oracles.rank_file(oracles.ranks_of(oracles.small_merges())))
    (tmp_path / "en.txt").write_text("the cat")
    (tmp_path / "lang=zh.txt").write_text("猫", "utf-8")


def test_json_page_and_text_equal_those_from_python(tmp_path):
    arguments = ["inspect", "t.json", "--corpus", "en=en.txt", "--corpus", "zh=lang=zh.txt"]
    arguments += ["--text", "the 猫", "--size", "300", "--parallel"]
    corpora = {"en": "en.txt", "zh": "lang=zh.txt"}
    report = gputok.inspect("t.json", corpora=corpora, text="the 猫", sizes=[300], parallel=True)
    data = run(*arguments, "--json", "--html", "r.html", "--byte-lengths", "lengths").json
    assert data == report.to_dict()
    assert (data["format"], data["version"]) == ("gputok-inspect", 1)
    assert data["tokenizers"][0]["corpora"][1]["curve"][0]["size"] == 300
    assert (tmp_path / "r.html").read_text("utf-8") == report.to_html()
    assert np.load("lengths").tolist() == data["tokenizers"][0]["byte_lengths"]
    assert run(*arguments).out.split() == str(report).split()


def test_a_pattern_goes_to_the_rank_file_and_a_pipe_is_read_once():
    arguments = ["t.json", "ranks", "--pattern", "cl100k", "--corpus", "in=-", "--json"]
    data = run("inspect", *arguments, stdin=b"the 12345").json
    expected = [
        oracles.case(name).encode(["the 12345"])[0] for name in ("tiny-gpt2", "tiny-cl100k")
    ]
    assert [one["corpora"][0]["tokens"] for one in data["tokenizers"]] == list(map(len, expected))
    assert data["tokenizers"][0]["fingerprint"] == gputok.load("t.json").fingerprint


def test_how_corpora_are_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a"}) + "\nnot json\n")
    items = ["both=en.txt", "lang=zh.txt", "both=a.jsonl"]
    arguments = [part for item in items for part in ("--corpus", item)]
    done = run("inspect", "-t", "t.json", *arguments, "--on-error", "skip", "--no-curve", "--json")
    assert [(c["name"], c["documents"], c["skipped"]) for c in done.json["corpora"]] == [
        ("both", 2, 1),
        ("lang=zh.txt", 1, 0),
    ]
    assert done.json["tokenizers"][0]["corpora"][0]["curve"] == []
    assert "Skipped 1 bad record" in done.err


def test_colour_is_for_terminals(monkeypatch):
    arguments = ["inspect", "t.json", "--text", "\x1b[2J[red]"]
    assert "\x1b" not in run(*arguments).out
    shown = run(*arguments, terminal=True).out
    assert "\x1b[38;5;16" in shown and "\x1b[2J" not in shown
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in run(*arguments, terminal=True).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a tokenizer"),
        (["ranks"], "pattern"),
        (["t.json", "ranks", "--pattern", "nonesuch"], "nonesuch"),
        (["t.json", "--corpus", "en="], "NAME=PATH"),
        (["t.json", "--corpus", "en=missing\x1b.txt"], r"missing\x1b.txt"),
        (["t.json", "--html", "no/r.html"], "Cannot write no/r.html"),
        (["t.json", "ranks", "--byte-lengths", "x.npy"], "takes one tokenizer"),
        (["t.json", "--size", "300", "--no-curve"], "Leave one out"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    done = run("inspect", *arguments)
    assert (done.status, done.out) == (1, "")
    assert message in done.err
