"""Other families' pipelines, every split behavior, and random patterns, on small vocabularies."""

import random

import pytest

from support import data, oracles, random_patterns, texts
from support.oracles import TiktokenCase, TokenizersCase, byte_level, split, tokenizer_json

BEHAVIORS = ("Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous")
BYTES_ONLY = byte_level(use_regex=False)

# Patterns beyond the compiler warn that the reference's engine splits for them.
slow_patterns = pytest.mark.filterwarnings("ignore::gputok.errors.GputokWarning")


def revealing(documents):
    """Merges for every pair of neighbouring bytes, so that nearly any wrong cut changes the ids."""
    joined = [(" " + text).encode() for text in documents]
    pairs = sorted(
        {(b[at : at + 1], b[at + 1 : at + 2]) for b in joined for at in range(len(b) - 1)}
    )
    random.Random(0).shuffle(pairs)
    return pairs


def whole_pieces(documents, stages):
    """A case in which every stretch of the documents is a token, so that ids show every cut."""
    stretches = sorted(all_stretches(documents))
    spellings = [oracles.spelled(stretch) for stretch in stretches]
    content = tokenizer_json(stages, merges=[], extra_tokens=spellings, ignore_merges=True)
    return TokenizersCase(content)


def all_stretches(documents):
    return {
        text[start:stop].encode()
        for text in documents
        for start in range(len(text))
        for stop in range(start + 1, len(text) + 1)
    }


@pytest.mark.parametrize("name", oracles.SYNTHETIC)
def test_family(name, load, device):
    subject = load(name)
    count = 1000 if device == "cpu" else 100
    subject.check_both_ways(texts.nasty_texts(3, count, subject.case.added))
    points = [*range(0x180), *texts.code_points(211 if device == "cpu" else 2999, start=0x180)]
    subject.check(list(texts.in_contexts(points)))


@pytest.mark.full
@pytest.mark.parametrize("name", ["tiny-nanochat", "tiny-qwen35", "tiny-kimi", "tiny-falcon"])
def test_family_at_length(name, load, device):
    subject = load(name)
    documents = data.mixed_sample(50_000_000 if device == "cpu" else 1_000_000)
    documents += texts.in_contexts(texts.code_points(1 if device == "cpu" else 53))
    documents += texts.nasty_texts(4, 20_000 if device == "cpu" else 1000, subject.case.added)
    for start in range(0, len(documents), 500):
        subject.check(documents[start : start + 500])


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_split_behavior(behavior, invert, load):
    documents = texts.over_alphabet(5, 60, "--ab.é", longest=8)
    for stage in (
        split("-|ab", behavior, invert=invert),
        split(".", behavior, invert=invert, kind="String"),
    ):
        load(whole_pieces(documents, [stage, BYTES_ONLY])).check(documents)


@pytest.mark.parametrize(
    "stage",
    [
        *({"type": "Punctuation", "behavior": behavior} for behavior in BEHAVIORS),
        *({"type": "Digits", "individual_digits": flag} for flag in (False, True)),
    ],
    ids=lambda stage: "-".join(map(str, stage.values())),
)
def test_fixed_stage_before_and_after_byte_level(stage, load):
    # As stand-ins, the bytes of é, ² and ¿ are letters, numbers and punctuation of their own.
    documents = texts.over_alphabet(6, 60, "a1²¿é,$ ٣", longest=8)
    load(whole_pieces(documents, [stage, BYTES_ONLY])).check(documents)
    load(TokenizersCase(tokenizer_json([BYTES_ONLY, stage], merges=revealing(documents)))).check(
        documents
    )


@pytest.mark.parametrize("use_regex", [False, True])
def test_prefix_space_goes_before_each_piece_that_reaches_byte_level(use_regex, load):
    documents = texts.over_alphabet(7, 80, "ab 1-\n", longest=8)
    stages = [
        split("-", "Removed"),
        split(r"\d"),
        byte_level(prefix_space=True, use_regex=use_regex),
    ]
    content = tokenizer_json([*stages, split("Ġa|b")], merges=revealing(documents))
    load(TokenizersCase(content)).check(documents)


def check_random_patterns(load, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        documents = [random_patterns.random_text(rng) for _ in range(40)]
        if seed % 2:
            pattern = random_patterns.random_pattern(rng, "tiktoken")
            tokens = [*oracles.ranks_of([]), *sorted(all_stretches(documents))]
            ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
            described = pattern.source
            case = TiktokenCase(ranks, pattern.source)
        else:
            stages = [
                split(
                    random_patterns.random_pattern(rng, "tokenizers", may_be_empty=True).source,
                    rng.choice(BEHAVIORS),
                    invert=rng.random() < 0.3,
                )
                for _ in range(rng.choice([1, 1, 2]))
            ]
            stages.insert(rng.choice([0, 1, 2, 2]), byte_level(use_regex=rng.random() < 0.2))
            described = stages
            case = whole_pieces(documents, stages)
        try:
            load(case).check(documents)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {described!r}: {error}") from None


@slow_patterns
def test_random_patterns(load, device):
    check_random_patterns(load, range(10 if device == "emulator" else 30))


@slow_patterns
@pytest.mark.full
def test_many_random_patterns(load, device):
    check_random_patterns(load, range(1000, 1300 if device == "emulator" else 3000))
