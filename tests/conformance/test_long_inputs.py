"""Runs of one kind of character, which make huge pieces and never let an automaton settle."""

import pytest

from support import oracles, texts

KINDS = list(texts.long_inputs(0))


def expected_ids(name, kind, text):
    case = oracles.case(name)
    if (name, kind) == ("o200k", "spaces"):
        # tiktoken's regex engine overflows its stack here, so it is given the two pieces.
        return case.oracle._encode_single_piece(text[:-2]) + case.oracle.encode_ordinary(" k")
    return case.encode([text])[0]


def check(subject, name, kind, scale):
    text = texts.long_inputs(scale)[kind]
    oracles.assert_same_ids([text], subject.encode([text]), [expected_ids(name, kind, text)])


@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-o200k"])
@pytest.mark.parametrize("kind", KINDS)
def test_run(name, kind, load, device):
    check(load(name), name, kind, 0.05 if device == "cpu" else 0.005)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["gpt2", "o200k"])
def test_run_of_millions(name, kind, load, device):
    check(load(name), name, kind, 0.1 if device == "reference" else 1.0)
