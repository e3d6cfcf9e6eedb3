"""Rank files and tekken.json."""

import base64
import json

import pytest

from gputok import formats, patterns
from gputok.definition import AddedToken
from gputok.errors import InputError
from support import data, oracles

RANKS = oracles.ranks_of([(b"a", b"b"), (b"ab", b"\0"), (b"ab\0", b"\xff")])
FILE = oracles.rank_file(RANKS)


@pytest.fixture
def read(tmp_path):
    def read(content, pattern="cl100k", **options):
        (tmp_path / "ranks").write_bytes(content)
        return formats.read(tmp_path / "ranks", pattern=pattern, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.rstrip(),
        FILE.replace(b"\n", b"\r\n"),
        FILE.replace(b"\n", b"\r"),
        FILE.replace(b" ", b"\t"),
        b"\xef\xbb\xbf" + FILE + b"\n\n",
        FILE.decode().encode("utf-16"),
        b"".join(reversed(FILE.splitlines(keepends=True))),
    ],
    ids=["plain", "no-last-newline", "crlf", "cr", "tabs", "bom", "utf-16", "reversed"],
)
def test_layouts(read, content):
    model = read(content).model
    assert (model.tokens, model.merges) == (tuple(RANKS), None)


def test_gap_and_empty_token(read):
    model = read(FILE + b"= 259\neHk= 261\n").model
    assert (model.tokens[259:], model.literal_ids) == ((b"", b"", b"xy"), {259})


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (b"eHk=\n", "line 260: expected a token in base64"),
        (b"eHk= \n", "line 260: expected"),
        (b"eHk 259\n", "line 260: expected"),
        (b"e=k= 259\n", "line 260: expected"),
        (b"e!k= 259\n", "line 260: expected"),
        (b"eHk= 259x\n", "line 260: expected"),
        (b"eHk= 99999999999999999999\n", "line 260: expected"),
        (b"eHk= 25", "line 260: line 26 has the same rank"),
        (b"YWI= 259\n", "line 260: line 257 has the same token"),
    ],
)
def test_damage_names_the_line(read, tail, message):
    with pytest.raises(InputError, match=f"ranks, {message}"):
        read(FILE + tail)


def test_missing_byte_is_refused_where_tiktoken_would_panic(read):
    with pytest.raises(InputError, match="byte 0x78"):
        read(oracles.rank_file(oracles.ranks_of([], without=b"x")))


def test_pattern_is_never_guessed(read):
    with pytest.raises(InputError, match=r"give `pattern`.*cl100k"):
        read(FILE, None)
    for word in ("cl100k_base", "gpt-4", ""):
        with pytest.raises(InputError, match="no pattern is called"):
            read(FILE, word)
    assert read(FILE, r"\w+").stages[0].pattern.source == r"\w+"


@pytest.mark.parametrize(
    ("name", "file"),
    [("cl100k", "cl100k_base"), ("o200k", "o200k_base"), ("llama3", "llama3"), ("qwen2", "qwen")],
)
def test_named_pattern_is_the_published_one(name, file):
    assert patterns.NAMED_PATTERNS[name] == data.published_pattern(file)


def test_special_tokens_with_ids_or_appended(read):
    assert read(FILE, special_tokens={"<s>": 300}).added_tokens == (AddedToken(300, "<s>", True),)
    assert [t.id for t in read(FILE, special_tokens=["<a>", "<b>"]).added_tokens] == [259, 260]


@pytest.mark.parametrize(
    ("special_tokens", "message"),
    [
        ({"<s>": 256}, "belongs to 'ab'; ids from 259 are free"),
        ({"<s>": -1}, "needs an id"),
        ({"<s>": "300"}, "needs an id"),
        ({"": 300}, "not empty"),
        ("<s>", "list of strings"),
    ],
)
def test_bad_special_tokens(read, special_tokens, message):
    with pytest.raises(InputError, match=message):
        read(FILE, special_tokens=special_tokens)


def tekken(version="v3", **more):
    config = {"pattern": ".", "default_vocab_size": 287, "default_num_special_tokens": 30}
    vocab = [{"rank": n, "token_bytes": base64.b64encode(t).decode()} for t, n in RANKS.items()]
    return json.dumps({"config": config | {"version": version}, "vocab": vocab, **more}).encode()


def test_tekken_moves_ranks_up_and_stops_at_its_size(read):
    definition = read(tekken(), None)
    assert definition.model.tokens[30:] == tuple(RANKS)[:257]
    names = {token.id: token.content for token in definition.added_tokens}
    assert (len(names), names[3], names[29]) == (30, "[INST]", "<SPECIAL_29>")
    assert (definition.bos_id, definition.eos_id, definition.pad_id) == (1, 2, 11)


def test_newer_tekken_lists_its_special_tokens(read):
    definition = read(tekken("v11", special_tokens=[{"rank": 0, "token_str": "</s>"}]), None)
    assert (definition.eos_id, definition.added_tokens[1].content) == (0, "<SPECIAL_1>")
    with pytest.raises(InputError, match="at special_tokens: expected"):
        read(tekken("v11"), None)


def test_damaged_tekken_names_the_entry(read):
    with pytest.raises(InputError, match=r"at vocab\[256\]: expected rank 256"):
        read(tekken().replace(b"YWI=", b"YWI"), None)
