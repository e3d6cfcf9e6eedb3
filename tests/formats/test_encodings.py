"""tiktoken's encodings by name, downloaded from a server on the loopback interface."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import tiktoken_ext.openai_public as published

from gputok import formats
from gputok.definition import EncodeOptions
from gputok.errors import InputError
from gputok.formats import encodings
from gputok.reference import Reference
from support import data, oracles, texts

REAL_URL, REAL_SHA256 = encodings.BASE_URL, dict(encodings.SHA256)
FILE = oracles.rank_file(oracles.ranks_of([(b"a", b"b")]))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(200 if self.server.body else 404)
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.requests = FILE, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(encodings, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        digest = hashlib.sha256(FILE).hexdigest()
        monkeypatch.setattr(encodings, "SHA256", dict.fromkeys(REAL_SHA256, digest))
        monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_download_is_kept_where_tiktoken_looks(server, tmp_path):
    assert formats.read("cl100k_base") == formats.read("cl100k_base")
    assert server.requests == ["/cl100k_base.tiktoken"]
    key = hashlib.sha1(f"{encodings.BASE_URL}/cl100k_base.tiktoken".encode()).hexdigest()
    assert [(p.name, p.read_bytes()) for p in (tmp_path / "cache").iterdir()] == [(key, FILE)]


def test_damaged_cache_is_fetched_again(server, tmp_path):
    formats.read("o200k_base")
    (cached,) = (tmp_path / "cache").iterdir()
    cached.write_bytes(FILE[:-9])
    assert formats.read("o200k_base").model.tokens[256] == b"ab"
    assert (len(server.requests), cached.read_bytes()) == (2, FILE)


@pytest.mark.parametrize(
    ("body", "message"), [(FILE[:-9], "SHA-256"), (b"", "404.*copy that file")]
)
def test_bad_download_is_neither_used_nor_kept(server, tmp_path, body, message):
    server.body = body
    with pytest.raises(InputError, match=message):
        formats.read("cl100k_base")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("cache", ["", "file/below"])
def test_cache_that_is_off_or_cannot_be_written(server, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", cache)
    assert formats.read("p50k_base") == formats.read("p50k_base")
    assert (len(server.requests), [path.name for path in tmp_path.iterdir()]) == (2, ["file"])


@pytest.mark.parametrize("name", published.ENCODING_CONSTRUCTORS)
def test_name_means_what_it_means_in_tiktoken(name, monkeypatch):
    ranks = encodings.ENCODINGS[name].ranks

    def load_ranks(url, expected_hash):
        assert (url, expected_hash) == (f"{REAL_URL}/{ranks}.tiktoken", REAL_SHA256[ranks])

    def load_gpt2(encoder_json_file, encoder_json_hash, **_):
        assert (encoder_json_file, encoder_json_hash) == (encodings.GPT2_URL, encodings.GPT2_SHA256)

    monkeypatch.setattr(published, "load_tiktoken_bpe", load_ranks)
    monkeypatch.setattr(published, "data_gym_to_mergeable_bpe_ranks", load_gpt2)
    theirs, ours = published.ENCODING_CONSTRUCTORS[name](), formats.read(name)
    assert {token.content: token.id for token in ours.added_tokens} == theirs["special_tokens"]

    case = oracles.TiktokenCase(oracles.ranks_of(oracles.small_merges()), theirs["pat_str"])
    reference = Reference(replace(ours, model=case.definition.model))
    documents = texts.nasty_texts(0, 100)
    ids = [reference.encode(text, EncodeOptions()) for text in documents]
    oracles.assert_same_ids(documents, ids, case.encode(documents))


def test_gpt2_is_read_from_the_file_that_tiktoken_caches(server, tmp_path, monkeypatch):
    vocab = data.vocabulary("hub/gpt2/vocab.json").read_bytes()
    monkeypatch.setattr(encodings, "GPT2_SHA256", hashlib.sha256(vocab).hexdigest())
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / hashlib.sha1(encodings.GPT2_URL.encode()).hexdigest()).write_bytes(vocab)
    tokens = formats.read("gpt2").model.tokens
    as_rank_file = oracles.rank_file({token: rank for rank, token in enumerate(tokens)})
    assert hashlib.sha256(as_rank_file).hexdigest() == REAL_SHA256["r50k_base"]
    assert not server.requests
