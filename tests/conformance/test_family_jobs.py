"""The bulk command and the loader, with each family of model."""

import pytest

import gputok
from support import families, jobs, texts
from support.commands import run
from support.loading import write

# Character BPE, with a suffix and from a .model; WordPiece; words; Unigram in both precisions.
NAMES = (
    *("tiny-llama", "tiny-suffix", "tiny-sp-pairs", "tiny-bert", "tiny-words"),
    *("tiny-t5", "tiny-sp-unigram"),
)
DOCUMENTS = [f"{number} {text}" for number, text in enumerate(texts.nasty_texts(7, 60, [jobs.EOS]))]


@pytest.fixture(params=NAMES)
def family(request, tmp_path):
    """The tokenizer's file, and the oracle's ids for each document."""
    case, path = families.case(request.param), tmp_path / "tokenizer"
    is_model_file = isinstance(case, families.SentencePieceCase)
    path.write_bytes(case.content if is_model_file else case.json.encode())
    end = next(token.id for token in case.definition.added_tokens if token.content == jobs.EOS)
    return path, [[*ids, end] for ids in case.encode(DOCUMENTS)]


def test_the_command_and_the_loader_give_the_oracles_ids(family, tmp_path):
    (path, expected), output = family, tmp_path / "ids"
    corpus = write(tmp_path / "a.jsonl", DOCUMENTS)
    options = "--eos", jobs.EOS, "--part-size", "2kB", "--device", "cpu", "--workers", 1
    outcome = run("encode", corpus, "-t", path, "-o", output, *options)
    assert outcome.status == 0, outcome.err
    assert jobs.stored(output) == expected

    tok, stream = gputok.load(path, device="cpu"), [id_ for ids in expected for id_ in ids]
    for source in corpus, gputok.TokenDataset(output):
        loader = gputok.TokenLoader(
            source,
            tok,
            seq_len=64,
            batch_size=4,
            eos=jobs.EOS,
            epochs=1,
            shuffle=False,
            device="cpu",
        )
        found = [id_ for batch in loader for id_ in batch["input_ids"].flatten().tolist()]
        assert found[: len(stream)] == stream
        assert loader.stats.tokens == len(stream)
