"""Every test here runs through the public interface, once on each backend."""

from functools import lru_cache

import pytest

import gputok
from support import oracles


class Subject:
    """A case's tokenizer on one device."""

    def __init__(self, case: oracles.Case, device: str) -> None:
        self.case = case
        self.device = device
        self.tok = gputok.load(case.definition, device=device, verify="off")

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


@lru_cache(maxsize=3)
def _named_subject(name: str, device: str) -> Subject:
    return Subject(oracles.case(name), device)


@pytest.fixture(params=["reference", "cpu", "emulator"])
def device(request) -> str:
    return request.param


@pytest.fixture
def load(device):
    """Loads a Case, or the name of one, on the test's device."""
    return lambda case: (_named_subject if isinstance(case, str) else Subject)(case, device)
