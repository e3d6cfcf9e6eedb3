"""A saved tokenizer gives the same ids in the library that its format belongs to."""

import json
import os
import random
from dataclasses import replace

import pytest

from gputok import formats
from gputok.definition import AddedToken, EncodeOptions
from gputok.errors import InputError, UnsupportedError
from gputok.reference import Reference
from support import oracles, texts
from support.oracles import TiktokenCase, TokenizersCase, added_token, byte_level, split

BYTES_ONLY = byte_level(use_regex=False)
AB = [(b"a", b"b")]


def listed(*arguments, merges=AB, **options):
    return TokenizersCase(oracles.tokenizer_json(*arguments, merges=merges, **options))


def saved_as_json(definition, folder):
    formats.write(definition, folder / "saved.json")
    return TokenizersCase((folder / "saved.json").read_text("utf-8"))


def saved_as_ranks(definition, folder):
    formats.write(definition, folder / "saved.tiktoken")
    arguments = json.loads((folder / "saved.tiktoken.json").read_bytes())
    ranks = oracles.read_ranks((folder / "saved.tiktoken").read_bytes())
    return TiktokenCase(ranks, arguments["pat_str"], arguments["special_tokens"])


def assert_same(saved, case, count=100):
    documents = texts.nasty_texts(0, count, case.added[:20] + case.added[-20:])
    documents += texts.token_joins(0, count * 5, case.definition.model.tokens)
    for special in (False, True):
        expected = case.encode(documents, special=special)
        oracles.assert_same_ids(documents, saved.encode(documents, special=special), expected)


@pytest.mark.parametrize("name", [*oracles.SYNTHETIC, "whisper"])
def test_json_in_tokenizers(name, tmp_path):
    case = oracles.case(name)
    saved = saved_as_json(case.definition, tmp_path)
    assert_same(saved, case)
    if isinstance(case, TokenizersCase):
        same = saved.definition == replace(case.definition, bos_id=None, eos_id=None, pad_id=None)
        assert same


@pytest.mark.full
@pytest.mark.parametrize("name", oracles.PUBLISHED)
def test_published_json_in_tokenizers(name, tmp_path):
    case = oracles.case(name)
    assert_same(saved_as_json(case.definition, tmp_path), case, count=5000)


def test_random_ranks_become_merges_with_the_same_ids(tmp_path):
    for seed in range(40):
        rng = random.Random(seed)
        words = texts.over_alphabet(seed, 40, "ab", longest=6)
        tokens = [*oracles.ranks_of([]), *(word.encode() for word in words if word)]
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
        case = TiktokenCase(ranks, ".+")
        documents = words + texts.over_alphabet(rng.random(), 60, "ab", longest=30)
        saved = saved_as_json(case.definition, tmp_path)
        oracles.assert_same_ids(documents, saved.encode(documents), case.encode(documents))


@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-cl100k", "tiny-kimi"])
def test_rank_file_in_tiktoken(name, tmp_path):
    case = oracles.case(name)
    assert_same(saved_as_ranks(case.definition, tmp_path), case)


def test_rank_file_survives_a_trip_through_json(tmp_path):
    case = oracles.case("tiny-o200k")
    saved = saved_as_ranks(saved_as_json(case.definition, tmp_path).definition, tmp_path)
    assert (saved.ranks, saved.special_tokens) == (case.ranks, case.special_tokens)
    assert_same(saved, case)


def test_pattern_is_translated_for_tiktoken(tmp_path):
    # In tokenizers `{1,3}+` repeats the group of digits, and in tiktoken it is possessive.
    case = listed([split(r"\p{N}{1,3}+|\P{N}"), BYTES_ONLY], merges=[(b"5", b"4")])
    assert saved_as_ranks(case.definition, tmp_path).encode(["7654"]) == [[55, 54, 256]]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (listed(normalizer="NFC"), "does not normalize"),
        (listed([byte_level(prefix_space=True)]), "prefix space"),
        (listed([split("a"), byte_level()]), "one pattern, not 2"),
        (listed([BYTES_ONLY, split("a")]), "after ByteLevel"),
        (listed([split(r"\S+|\s", "Contiguous"), BYTES_ONLY]), "'contiguous'"),
        (listed([split(r"\S+|\s(?!a)"), BYTES_ONLY]), "drop the text"),
        (listed(added=[added_token("<t>")]), "'<t>' is not one"),
        (listed(without=b"x"), "byte 0x78"),
        (listed(extra_tokens=["xy"]), "would merge 120 and 121"),
        (listed(extra_tokens=["xyz"]), "never gives token 257"),
        (listed(extra_tokens=["中"]), "only decodes"),
        (listed(merges=[*AB, (b"b", b"c"), *AB]), "257 merges before 256"),
    ],
)
def test_unfaithful_rank_file_is_refused(case, reason, tmp_path):
    with pytest.raises(UnsupportedError, match=reason):
        formats.write(case.definition, tmp_path / "saved.tiktoken")
    assert not list(tmp_path.iterdir())


def test_folder_in_transformers(tmp_path):
    import transformers

    case = oracles.case("tiny-added")
    end, mask = (token.id for token in case.definition.added_tokens[:2])
    definition = replace(case.definition, eos_id=end, pad_id=mask, chat_template="{{ eos_token }}")
    (tmp_path / "chat_template.jinja").write_text("stale")
    formats.write(definition, tmp_path)
    assert formats.read(tmp_path) == definition

    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path, local_files_only=True)
    assert (loaded.bos_token_id, loaded.eos_token_id, loaded.pad_token_id) == (None, end, mask)
    assert (len(loaded), loaded.chat_template) == (definition.vocab_size, "{{ eos_token }}")
    documents = texts.nasty_texts(0, 100, case.added)
    expected = case.encode(documents, special=True)
    oracles.assert_same_ids(documents, loaded(documents)["input_ids"], expected)


def test_folder_gives_no_role_to_a_token_that_transformers_would_then_cut_out(tmp_path):
    formats.write(replace(listed().definition, pad_id=ord("a")), tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_bytes())["pad_token"] is None


def test_equal_tokenizers_give_equal_bytes(tmp_path):
    definition = oracles.case("tiny-added").definition
    first = saved_as_json(definition, tmp_path)
    assert saved_as_json(formats.loads(formats.dumps(definition)), tmp_path).json == first.json


def test_failed_save_leaves_the_old_files(tmp_path, monkeypatch):
    formats.write(listed().definition, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    outcomes = iter([None, OSError(28, "No space left on device")])

    def fsync(_):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(InputError, match=r"tokenizer\.json: No space left"):
        formats.write(oracles.case("tiny-added").definition, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_path_of_no_known_format_is_refused(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for name in ("vocab.txt", "notes"):
        with pytest.raises(InputError, match=r"X\.json, X\.tiktoken, X\.model or a folder"):
            formats.write(listed().definition, tmp_path / name)


@pytest.mark.parametrize("name", ["tiny-cl100k", "tiny-added"])
def test_appended_tokens_change_no_id_also_after_export(name, tmp_path):
    old = oracles.case(name).definition
    size = old.vocab_size
    new = formats.with_tokens(old, ["<new>", "<|endoftext|>", " the", "<new>"], special=False)
    new = formats.with_tokens(new, ["<end>"], special=True)
    assert (new.model, new.added_tokens[:-3]) == (old.model, old.added_tokens)
    ours = {token.content: token.id for token in new.added_tokens}
    assert [ours["<new>"], ours[" the"], ours["<end>"]] == [size, size + 1, size + 2]

    saved = saved_as_json(new, tmp_path)
    assert {content: saved.oracle.token_to_id(content) for content in ours} == ours
    text = "a<new> the<end>"
    assert saved.encode([text]) == [Reference(new).encode(text, EncodeOptions())]


def test_text_that_is_a_token_keeps_its_id():
    new = formats.with_tokens(listed().definition, {"z!", "ab", "y!"}, special=False)
    assert [(t.content, t.id) for t in new.added_tokens] == [("ab", 256), ("y!", 257), ("z!", 258)]


@pytest.mark.parametrize(
    ("added", "reason"),
    [
        ([AddedToken(300, "é")], "take it for the token with id 233"),
        ([AddedToken(300, "<a>"), AddedToken(300, "<b>")], "shares its id with '<a>'"),
        ([AddedToken(300, "Ġx")], "text that is not this token"),
    ],
)
def test_unfaithful_json_is_refused(added, reason, tmp_path):
    definition = replace(listed(ignore_merges=True).definition, added_tokens=tuple(added))
    with pytest.raises(UnsupportedError, match=reason):
        formats.write(definition, tmp_path / "folder")
    assert not list(tmp_path.iterdir())
