"""Where the assistant's turns lie in a rendered conversation."""

import re
from collections.abc import Callable
from typing import Any

from gputok.chat.templates import CLOSE, OPEN
from gputok.errors import InputError

Message = dict[str, Any]
Span = tuple[int, int]
# The text of some messages, with or without the generation prompt.
Render = Callable[[list[Message], bool], str]

_BLOCK_EDGE = re.compile(f"[{OPEN}{CLOSE}]")
_CONTENT_EDGE = re.compile("\ud803([0-9]+)\ud804")


def from_blocks(marked: str) -> tuple[str, list[Span]]:
    """The text without the marks of its generation blocks, and the blocks' spans."""
    spans, opened = [], []
    for earlier, edge in enumerate(_BLOCK_EDGE.finditer(marked)):
        if edge[0] == OPEN:
            opened.append(edge.start() - earlier)
        elif opened:
            spans.append((opened.pop(), edge.start() - earlier))
    return _BLOCK_EDGE.sub("", marked), spans


class TurnFinder:
    """For a template without generation blocks. `special` matches any special token.

    A turn is what a model would have to generate: from the end of the generation prompt after the
    earlier messages, through the token that closes the turn.
    """

    def __init__(
        self, render: Render, messages: list[Message], prompted: bool, special: re.Pattern[str]
    ) -> None:
        self._render, self._messages, self._prompted = render, messages, prompted
        self._special = special
        self.text = render(messages, prompted)
        self._edges: dict[int, int] | None = None

    def spans(self) -> list[Span]:
        roles = [message["role"] for message in self._messages]
        return [self._turn(index) for index, role in enumerate(roles) if role == "assistant"]

    def _turn(self, index: int) -> Span:
        start, stop = self._length_of(index, True), self._length_of(index + 1, False)
        if start is None or stop is None or stop < start or self._has_ending(stop):
            return self._turn_around_content(index, start)
        # A line break after the closing token is the template's: generation stops before it.
        written = self.text[start:stop].rstrip()
        ends = [match.end() for match in self._special.finditer(written)]
        return start, start + len(written) if ends[-1:] == [len(written)] else stop

    def _length_of(self, count: int, prompted: bool) -> int | None:
        """Of the first `count` messages' text, if the whole text starts with that."""
        if (count, prompted) == (len(self._messages), self._prompted):
            return len(self.text)
        try:
            text = self._render(self._messages[:count], prompted)
            # Some templates have no generation prompt, though they write a header for each turn.
            if prompted and self._lacks_prompt(text, count):
                return None
        except InputError:
            return None
        return len(text) if count and self.text.startswith(text) else None

    def _has_ending(self, stop: int) -> bool:
        """Whether the text up to `stop` includes a mark that only the conversation's end gets."""
        if self._prompted or stop < len(self.text):
            return False
        try:
            return not self._render(self._messages, True).startswith(self.text)
        except InputError:
            return False

    def _lacks_prompt(self, text: str, count: int) -> bool:
        has_content = isinstance(self._messages[count].get("content"), str)
        if not has_content or self.text.startswith(self._messages[count]["content"], len(text)):
            return False
        return text == self._render(self._messages[:count], False)

    def _turn_around_content(self, index: int, start: int | None) -> Span:
        """Where the template writes earlier turns differently once later ones follow."""
        if self._edges is None:
            self._edges = self._content_edges()
        start = self._edges.get(2 * index) if start is None else start
        if start is None:
            raise InputError(
                f"cannot tell where message {index} lies in the chat template's output. Use a "
                "template that has {% generation %} and {% endgeneration %} around such turns"
            )
        stop = self._edges.get(2 * index + 1, start)
        later = [at for edge, at in self._edges.items() if edge > 2 * index + 1 and at >= stop]
        closing = self._special.search(self.text, stop, min(later, default=len(self.text)))
        return start, closing.end() if closing else stop

    def _content_edges(self) -> dict[int, int]:
        """Where message n's content starts (2n) and stops (2n + 1), found by marking them."""
        messages = [_with_marks(message, 2 * n) for n, message in enumerate(self._messages)]
        marked = self._render(messages, self._prompted)
        edges, removed = {}, 0
        for mark in _CONTENT_EDGE.finditer(marked):
            edges[int(mark[1])] = mark.start() - removed
            removed += len(mark[0])
        return edges if _CONTENT_EDGE.sub("", marked) == self.text else {}


def _with_marks(message: Message, edge: int) -> Message:
    """The marks go inside any white space at the ends, which the template may trim."""
    content = message.get("content")
    if isinstance(content, list):
        parts = [
            _marked(part, "text", edge) if isinstance(part, dict) else part for part in content
        ]
        return message | {"content": parts}
    return _marked(message, "content", edge)


def _marked(holder: Message, key: str, edge: int) -> Message:
    text = holder.get(key)
    if not isinstance(text, str) or not (core := text.strip()):
        return holder
    return holder | {key: text.replace(core, f"\ud803{edge}\ud804{core}\ud803{edge + 1}\ud804", 1)}
