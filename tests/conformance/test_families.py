"""WordPiece, Unigram, word-level and character-level BPE against their own libraries."""

import random
from functools import lru_cache

import pytest

import gputok
from support import data, families, oracles, texts

QUICK_BYTES = {"reference": 20_000, "cpu": 300_000, "emulator": 20_000}
FULL_BYTES = {"reference": 1_000_000, "cpu": 20_000_000, "emulator": 1_000_000}
SPELLINGS = ["▁", "<0x41>", "<unk>", "[UNK]", "##", "</w>", "> </", "-------", "_"]


class Subject:
    def __init__(self, name: str, device: str) -> None:
        self.case = families.case(name)
        self.tok = _loaded(name).to(device)
        self.backend = "cpu" if device == "emulator" and name in families.CPU_ONLY else device

    def check(self, documents, *, special=False) -> None:
        options = {"allowed_special": "all", "add_special_tokens": True} if special else {}
        for start in range(0, len(documents), 1000):
            some = documents[start : start + 1000]
            batch = self.tok.encode_batch(some, **options)
            assert batch.backend == self.backend
            oracles.assert_same_ids(some, batch.tolist(), self.case.encode(some, special=special))

    def check_seeded_text(self, count: int) -> None:
        added = self.case.added[:8]
        disguised = [f"{token[0]}\x0b{token[1:].upper()}" for token in added[:2]]
        disguised += [f"{token[0]}\x0b{token[1:]}" for token in added[:2]]
        documents = texts.nasty_texts(1, count, added + disguised + SPELLINGS)
        self.check(documents)
        self.check(documents, special=True)
        tokens = [t.replace("▁".encode(), b" ") for t in self.case.definition.model.tokens]
        self.check(texts.token_joins(2, 2 * count, [t.removeprefix(b"##") for t in tokens]))

    def check_corpora(self, size: int) -> None:
        documents = data.mixed_sample(size)
        assert sum(len(text.encode()) for text in documents) > size * 0.99
        self.check(documents)


@lru_cache(maxsize=2)
def _loaded(name: str) -> gputok.Tokenizer:
    return gputok.load(families.case(name).definition, device="cpu", verify="off")


@pytest.mark.parametrize("name", families.SYNTHETIC)
def test_small_tokenizers(name, device):
    subject = Subject(name, device)
    subject.check_seeded_text(600 if device == "cpu" else 60)
    subject.check(list(texts.long_inputs(0.0006).values()))


@pytest.mark.parametrize("name", families.SYNTHETIC)
def test_one_text_and_a_long_document_on_the_cpu(name):
    subject = Subject(name, "cpu")
    documents = texts.nasty_texts(3, 100, SPELLINGS)
    assert [subject.tok.encode(text) for text in documents] == subject.case.encode(documents)
    if name in ("tiny-mistral", "tiny-gemma", "tiny-bert", "tiny-t5", "tiny-sp-unigram"):
        long = "".join(texts.nasty_texts(4, 3000, subject.case.added)) * 3
        assert len(long) > 1 << 19
        subject.check([long, "a b"], special=True)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_random_pipelines(device):
    chance = random.Random(0)
    model = families.unigram_model([*texts.WORDS, "▁▁", "▁the", "_", *texts.SPACES])
    cutters = [
        *("Whitespace", "WhitespaceSplit", "BertPreTokenizer"),
        {"type": "Punctuation", "behavior": "MergedWithNext"},
        oracles.split("[a-h]", "Removed"),
    ]
    normalizers = [{"type": "NFKC"}, {"type": "Lowercase"}, families.replace("a", "bc")]
    normalizers += [{"type": "Prepend", "prepend": "x"}, families.replace("  ", " ")]
    added = [oracles.added_token("<T>", lstrip=True), oracles.added_token("qz", normalized=True)]
    for seed in range(40):
        prepend = chance.choice(["always", "first", "first", "never"])
        marker = families.metaspace(
            prepend, cuts=chance.random() < 0.5, sign=chance.choice("▁_é😀")
        )
        before, after = (chance.sample(cutters, chance.randrange(2)) for _ in range(2))
        steps = chance.sample(normalizers[: 4 + (prepend != "first")], chance.randrange(3))
        steps = [] if before and prepend == "first" else steps
        content = families.tokenizer_json(model, [*before, marker, *after], steps, None, added)
        case = families.FamilyCase(content)
        documents = texts.nasty_texts(seed, 60, ["<T>", "▁", "qz"], longest=10)
        found = gputok.load(case.definition, device=device).encode_batch(documents)
        assert found.backend == device
        oracles.assert_same_ids(documents, found.tolist(), case.encode(documents))


def test_a_long_document_under_a_normalizer_that_does_nothing():
    idle = dict.fromkeys(
        ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"], False
    )
    model = families.word_piece_model(texts.WORDS)
    content = families.tokenizer_json(model, ["Whitespace"], [{"type": "BertNormalizer", **idle}])
    tok = gputok.load(families.FamilyCase(content).definition, device="cpu")
    short = tok.encode("the<|endoftext|>", allowed_special="all")
    assert tok.encode("the<|endoftext|>" * 40_000, allowed_special="all") == short * 40_000


# XLM-R has T5's pipeline, and takes ten times as long to load.
@pytest.mark.parametrize("name", [name for name in families.PUBLISHED if "xlmr" not in name])
def test_quick_share(name, device):
    subject = Subject(name, device)
    subject.check_corpora(QUICK_BYTES[device])
    subject.check_seeded_text(200 if device == "cpu" else 30)
    points = [*range(0x100), *texts.code_points(999 if device == "cpu" else 9999, start=0x100)]
    subject.check(list(texts.in_contexts(points)))


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_the_float32_sum_runs_through_the_text_and_restarts(device):
    chance = random.Random(0)
    ties = ["-" * n for n in range(4, 12)] + ["....", "!!!", "0000", "zzz", "界", "token"]
    text = " ".join(chance.choices(ties, k=12_000))
    subject = Subject("t5-sp", device)
    subject.check([text])
    # The test has teeth: these words get other ids alone, and the sum passes the limit twice.
    ids = subject.tok.encode(text)
    assert ids != [id_ for word in subject.case.encode(text.split()) for id_ in word]
    assert sum(subject.case.definition.model.scores[id_] for id_ in ids) < -200_000


def test_text_never_gives_a_special_id_where_tokenizers_slips(device):
    subject = Subject("t5", device)
    subject.case.oracle.encode_special_tokens = True
    assert 1 in subject.case.oracle.encode("a</s>b", add_special_tokens=False).ids
    assert 1 not in subject.tok.encode_batch(["a</s>b"])[0]


@pytest.mark.full
@pytest.mark.parametrize("name", families.PUBLISHED)
def test_corpora(name, device):
    Subject(name, device).check_corpora(FULL_BYTES[device])


@pytest.mark.full
@pytest.mark.parametrize("name", [*families.PUBLISHED, "tiny-suffix", "tiny-affixes"])
def test_every_code_point(name):
    lines = [f"a{chr(point)}b {chr(point)} " for point in texts.code_points()]
    Subject(name, "cpu").check(["".join(lines[at : at + 256]) for at in range(0, len(lines), 256)])


@pytest.mark.full
@pytest.mark.parametrize("name", families.PUBLISHED)
def test_long_documents(name):
    whole = "\n".join(data.mixed_sample(2_000_000))
    Subject(name, "cpu").check([whole, *texts.long_inputs(0.05).values()])
