"""The thirteen published tokenizers against the libraries that their files belong to."""

import pytest

from support import data, oracles, texts

pytestmark = pytest.mark.parametrize("name", oracles.PUBLISHED)

QUICK_BYTES = {"reference": 30_000, "cpu": 400_000, "emulator": 30_000}
FULL_BYTES = {"reference": 1_000_000, "cpu": 50_000_000, "emulator": 1_000_000}


def check_corpora(subject, size):
    documents = data.mixed_sample(size)
    assert sum(len(text.encode()) for text in documents) > size * 0.99
    for start in range(0, len(documents), 1000):
        subject.check(documents[start : start + 1000])


def check_seeded_text(subject, count):
    case = subject.case
    subject.check_both_ways(texts.nasty_texts(1, count, case.added[:20] + case.added[-20:]))
    subject.check(texts.token_joins(2, count * 4, case.definition.model.tokens))


# One test for each tokenizer, so that pytest-xdist does not load it in every process.
def test_quick_share(name, load, device):
    subject = load(name)
    check_corpora(subject, QUICK_BYTES[device])
    check_seeded_text(subject, 500 if device == "cpu" else 60)
    step = 499 if device == "cpu" else 4999
    points = [*range(0x100), *texts.code_points(step, start=0x100 + len(name))]
    subject.check(list(texts.in_contexts(points)))


@pytest.mark.full
def test_corpora(name, load, device):
    check_corpora(load(name), FULL_BYTES[device])


@pytest.mark.full
def test_seeded_text(name, load, device):
    check_seeded_text(load(name), 20_000 if device == "cpu" else 1000)


@pytest.mark.full
def test_code_points_in_context(name, load, device):
    points = texts.code_points(1 if device == "cpu" else 53)
    for start in range(0, len(points), 1 << 16):
        load(name).check(list(texts.in_contexts(points[start : start + (1 << 16)])))


@pytest.mark.full
def test_every_token_alone(name, load, device):
    tokens = oracles.case(name).definition.model.tokens[:: 1 if device == "cpu" else 13]
    load(name).check([token.decode(errors="ignore") for token in tokens])
