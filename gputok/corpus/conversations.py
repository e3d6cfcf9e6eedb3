"""Chat records. A corpus passes each conversation on as JSON text, like any other document."""

import json
from typing import Any

BESIDE = ("tools", "documents")  # fields of a record that the chat template reads too


def from_arrow(messages: Any, beside: dict[str, Any]) -> Any:
    """A column of lists of messages, and any columns beside it, as a column of JSON."""
    import pyarrow

    names = ["messages", *beside]
    rows = zip(*(column.to_pylist() for column in (messages, *beside.values())), strict=True)
    records = (_without_nulls(dict(zip(names, row, strict=True))) for row in rows)
    texts = [
        json.dumps(record, default=str) if record.get("messages") else "" for record in records
    ]
    return pyarrow.array(texts, pyarrow.large_string())


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the keys of all the others, and a template would see those."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, dict):
        kept = (key for key, item in value.items() if item is not None or key == "content")
        return {key: _without_nulls(value[key]) for key in kept}
    return value


def parse(text: bytes) -> dict[str, Any]:
    """Raises ValueError. Tables often hold a list, or each item of one, as a string of JSON."""

    def opened(value: Any) -> Any:
        return (
            json.loads(value) if isinstance(value, str) and value[:1] in "[{" and value else value
        )

    record = json.loads(text)
    if not isinstance(record, dict) or "messages" not in record:
        record = {"messages": record}
    fields = {name: opened(record[name]) for name in ("messages", *BESIDE) if name in record}
    return {name: list(map(opened, v)) if isinstance(v, list) else v for name, v in fields.items()}
