"""What the backends take from the reference. Its ids are tested in tests/conformance."""

import pytest

from gputok.definition import AddedToken, ByteLevel, BytePairModel, Definition, EncodeOptions
from gputok.errors import InputError
from gputok.reference import Reference

BYTES = tuple(bytes([byte]) for byte in range(256))
REFERENCE = Reference(
    Definition(
        BytePairModel((*BYTES, b"", b"", b"old"), (), literal_ids=frozenset([257])),
        (ByteLevel(),),
        (AddedToken(300, "<s>", special=True), AddedToken(258, "né")),
    )
)


def test_segments_are_real_bytes_and_numbers_of_added_tokens():
    options = EncodeOptions(frozenset([300]))
    assert REFERENCE.segments("<s>à bné", options) == [0, "à".encode(), b" b", 1]
    assert REFERENCE.segments("<s>", EncodeOptions()) == [b"<", b"s", b">"]


def test_prefix_and_suffix_surround_an_empty_document_too():
    assert REFERENCE.encode("", EncodeOptions(prefix=(1, 2), suffix=(3,))) == [1, 2, 3]


def test_added_token_wins_over_the_model_and_an_empty_token_is_nothing():
    assert REFERENCE.decode_bytes([97, 257, 258, 300]) == "ané<s>".encode()


@pytest.mark.parametrize("id_", [-1, 256, 299, 301])
def test_unknown_id_is_named_with_its_position(id_):
    with pytest.raises(InputError, match=f"id {id_} at position 1"):
        REFERENCE.decode_bytes([97, id_])
