import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gputok
from gputok.batch import TextBatch
from gputok.batch.intake import as_text_batch

TEXTS = ["héllo", "", "a longer text than a view holds inline 中文", "😀"]
BYTES = [text.encode() for text in TEXTS]
TYPES = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()]

COLUMNS = {
    "tuple": tuple(TEXTS),
    "mixed": [TEXTS[0], BYTES[1], bytearray(BYTES[2]), memoryview(BYTES[3])],
    "numpy": np.array(TEXTS),
    "numpy bytes": np.array(BYTES),
    "numpy objects": np.array(TEXTS, object),
    "numpy strings": np.array(TEXTS, np.dtypes.StringDType()),
    "pandas": pd.Series(TEXTS, index=[9, 8, 7, 6]),
    "pandas objects": pd.Series(TEXTS, dtype=object),
    "pandas arrow": pd.Series(TEXTS, dtype=pd.ArrowDtype(pa.string())),
    "pandas categories": pd.Series(TEXTS, dtype="category"),
    "dictionary": pa.array(TEXTS).dictionary_encode(),
    **{f"sliced {kind}": pa.array(["x", *TEXTS, "y"], kind)[1:-1] for kind in TYPES},
    **{f"chunked {kind}": pa.chunked_array([TEXTS[:1], [], TEXTS[1:]], kind) for kind in TYPES},
}


def documents(batch):
    return [batch[i] for i in range(len(batch))]


@pytest.mark.parametrize("name", COLUMNS)
def test_every_kind_of_column_gives_the_same_documents(name):
    batch = as_text_batch(COLUMNS[name])
    assert documents(batch) == BYTES
    assert batch.data.tobytes() == b"".join(BYTES)
    assert documents(batch.slice(1, 3)) == BYTES[1:3]


def test_an_arrow_buffer_is_read_in_place():
    column = pa.array(TEXTS)
    assert as_text_batch(column).data.ctypes.data == column.buffers()[2].address


@pytest.mark.parametrize("empty", [[], pa.array([]), pa.chunked_array([], pa.string()), iter(())])
def test_an_empty_batch(empty):
    assert as_text_batch(empty).offsets.tolist() == [0]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("text", "one string"),
        (b"text", "one string"),
        (7, "sequence of str or bytes, not int"),
        ({"text": "a"}, "not dict"),
        (["a", None], "Document 1 is null"),
        (["a", "b", 3], "Document 2 is of type int"),
        (pa.array(["a", None]), "Document 1 is null"),
        (pd.Series(["a", None]), "Document 1 is"),
        (pa.array([1]), "column of int64"),
        (pa.table({"text": ["a"]}), "one column"),
        (pd.DataFrame({"text": ["a"]}), "one column"),
        ([b"ok", b"ab\xff"], "Document 1 is not valid UTF-8 at byte 2"),
        (pa.array([b"\xe4\xb8", b"\xad"]).view(pa.string()), "Document 0 is not valid UTF-8"),
    ],
)
def test_bad_input_names_the_cause_and_the_place(texts, message):
    with pytest.raises(gputok.InputError, match=message):
        as_text_batch(texts)


def test_replacing_is_as_in_python():
    broken = [b"a\xffb", b"fine", b"\xe4\xb8", b"\xed\xa0\x80"]
    expected = [text.decode(errors="replace").encode() for text in broken]
    assert documents(as_text_batch(broken, errors="replace")) == expected
    assert documents(as_text_batch(pa.array(broken), errors="replace")) == expected


def test_native_validation_agrees_with_python():
    edges = bytes.fromhex("007f808f909fa0bfc0c1c2dfe0e1ecedeeeff0f1f3f4f5fdfeff")
    tails = [b"", b"\x80", b"\xbf\x80", b"a"]
    cases = [
        b"a" * lead + bytes(three) + tail + b"b" * trail
        for three in itertools.product(edges, repeat=3)
        for tail, (lead, trail) in zip(tails, [(0, 0), (30, 40), (31, 0), (29, 70)], strict=True)
    ]
    expected = [case.decode(errors="ignore").encode() == case for case in cases]
    assert TextBatch.of(cases).view.validity(2).astype(bool).tolist() == expected
