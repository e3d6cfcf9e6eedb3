"""The bulk command and the loader, with a file of each family."""

import json

import pytest

import gputok
from support import families, oracles, texts
from support.commands import run

pytestmark = pytest.mark.parametrize(
    "name",
    [
        "tiny-llama",
        "tiny-suffix",
        "tiny-bert",
        "tiny-words",
        "tiny-t5",
        "tiny-sp-unigram",
        "tiny-sp-pairs",
    ],
)
DOCUMENTS = [f"the {text}" for text in texts.nasty_texts(0, 120)]
END = "<|endoftext|>"


@pytest.fixture
def files(name, tmp_path):
    case = families.case(name)
    tokenizer = tmp_path / ("x.model" if "-sp-" in name else "x.json")
    tokenizer.write_bytes(case.content if "-sp-" in name else case.json.encode())
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return tokenizer, corpus


def expected_ids(name):
    case = families.case(name)
    (end,) = (token.id for token in case.definition.added_tokens if token.content == END)
    return [[*ids, end] for ids in case.encode(DOCUMENTS)]


def test_the_bulk_command(name, files, tmp_path):
    tokenizer, corpus = files
    output = tmp_path / "tokens"
    outcome = run("encode", corpus, "-t", tokenizer, "-o", output, "--eos", END, "--verify", "full")
    assert outcome.status == 0, outcome.err
    dataset = gputok.TokenDataset(output)
    written = [dataset[index].tolist() for index in range(len(dataset))]
    oracles.assert_same_ids(DOCUMENTS, written, expected_ids(name))


def test_the_loader(name, files):
    tokenizer, corpus = files
    loader = gputok.TokenLoader(
        corpus, gputok.load(tokenizer), seq_len=64, batch_size=2, steps=8, eos=END, shuffle=False
    )
    stream = [id_ for batch in loader for id_ in batch["input_ids"].flatten().tolist()]
    assert stream == [id_ for ids in expected_ids(name) for id_ in ids][: 64 * 2 * 8]
