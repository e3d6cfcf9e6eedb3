"""Every test here runs through the public interface, once on each backend."""

from functools import cache, lru_cache

import pytest

import gputok
from support import oracles


class Subject:
    """A case's tokenizer on one device."""

    def __init__(self, case: oracles.Case, tok: gputok.Tokenizer, device: str) -> None:
        self.case = case
        self.tok = tok
        self.device = device

    def encode(self, documents, **options) -> list[list[int]]:
        batch = self.tok.encode_batch(documents, **options)
        assert batch.backend == self.device
        return batch.tolist()

    def check(self, documents, *, special: bool = False) -> None:
        options = {"allowed_special": "all", "add_special_tokens": True} if special else {}
        expected = self.case.encode(documents, special=special)
        oracles.assert_same_ids(documents, self.encode(documents, **options), expected)

    def check_both_ways(self, documents) -> None:
        self.check(documents)
        self.check(documents, special=True)


def _load(case: oracles.Case, device: str) -> gputok.Tokenizer:
    return gputok.load(case.definition, device=device, verify="off")


@cache
def _compiled(name: str) -> gputok.Tokenizer:
    """Its tables take a while to build, and `to` shares them."""
    tok = _load(oracles.case(name), "cpu")
    tok.encode_batch(["a"])
    return tok


@lru_cache(maxsize=3)
def _named(name: str, device: str) -> gputok.Tokenizer:
    return (
        _load(oracles.case(name), device) if device == "reference" else _compiled(name).to(device)
    )


@pytest.fixture(params=["reference", "cpu", "emulator"])
def device(request) -> str:
    return request.param


@pytest.fixture
def load(device):
    """Loads a Case, or the name of one, on the test's device."""

    def load(case: oracles.Case | str) -> Subject:
        if isinstance(case, str):
            return Subject(oracles.case(case), _named(case, device), device)
        return Subject(case, _load(case, device), device)

    return load
