"""HTML and SVG in which every string is text unless `tag` made it."""

import html
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Markup:
    source: str


Content: TypeAlias = "Markup | str | Iterable[Content]"


def tag(element: str, *content: Content, **attributes: object) -> Markup:
    """`class_` is written `class`, and `text_anchor` is written `text-anchor`."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
    )
    return Markup(f"<{element}{written}>{_source(content)}</{element}>")


def _source(content: Content) -> str:
    if isinstance(content, Markup):
        return content.source
    if isinstance(content, str):
        return html.escape(content, quote=False)
    return "".join(map(_source, content))
