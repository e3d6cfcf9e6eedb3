"""The page and the terminal text: they show the figures, and users' text stays text."""

import json
import re
import unicodedata
from functools import cache
from html.parser import HTMLParser

import pytest

import gputok
from gputok.report import terminal, wording
from support import oracles

MARKUP = [
    "<script>alert(1)</script>",
    '"onmouseover="alert(1)',
    "</style></svg></title><!--",
    "&lt;&amp;",
    "[red]x[/red]:smile:",
    "{0}%s",
]
CONTROLS = "\x00\x07\r\n\x1b[2J\x1b]0;t\x07\x7f\x9b\u202e\u2066\u200f\u061c\u2028\ufeff"
ESCAPED = r"\x00\x07\r\n\x1b[2J\x1b]0;t\x07\x7f\u009b\u202e\u2066\u200f\u061c\u2028\ufeff"
ELEMENTS = """html head meta title style body h1 h2 h3 nav a section p div span small i bdi bdo dl
    dt dd table thead tbody tr th td details summary figure figcaption svg line text polyline circle
    rect"""
ATTRIBUTES = """lang charset http-equiv content name href id class style title dir viewbox role
    aria-label x y x1 x2 y1 y2 cx cy r points width height text-anchor"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def steering(text):
    categories = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return {sign for sign in text if unicodedata.category(sign) in categories} - {"\n"}


@cache
def awkward_report(folder):
    """Markup and control characters in names, a path, tokens, a text and a failed round trip."""
    path = folder / "<b>\x1b[1m\u202e\udcff.jsonl"
    path.write_text(json.dumps({"text": "z<i>\x1b[0m\u202e"}))
    tok = gputok.load(oracles.case("tiny-missing").definition).with_tokens([*MARKUP, CONTROLS])
    return gputok.inspect(
        {MARKUP[0]: tok, CONTROLS + MARKUP[1]: tok},
        corpora={MARKUP[2] + CONTROLS: path, "".join(MARKUP[3:]): ["the text"]},
        text=" ".join([*MARKUP, CONTROLS, "\ud800"]),
    )


@pytest.fixture
def awkward(tmp_path_factory):
    return awkward_report(tmp_path_factory.getbasetemp())


def test_the_page_has_only_its_own_elements_and_loads_nothing(awkward):
    source = awkward.to_html()
    page = Page(source)
    assert {name for name, _ in page.elements} <= set(ELEMENTS.split())
    assert {name for _, found in page.elements for name in found} <= set(ATTRIBUTES.split())
    anchors = [f"#{section['id']}" for section in page.all("section")]
    assert [link["href"] for link in page.all("a")] == anchors and len(anchors) == 5
    assert not re.search(r"url\(|@import|://", source)
    assert page.all("meta")[1]["content"].startswith("default-src 'none'")


def test_users_text_stays_text_in_the_page(awkward):
    source = awkward.to_html()
    page = Page(source)
    assert steering(source) == set()
    assert {*MARKUP, ESCAPED, ESCAPED + MARKUP[1], r"z<i>\x1b[0m\u202e"} <= set(page.texts)
    assert any(r"<b>\x1b[1m\u202e\xff.jsonl, line 1" in text for text in page.texts)
    assert ESCAPED + MARKUP[1] in {bar.get("title") for bar in page.all("div")}


def test_users_text_stays_text_in_the_terminal(awkward):
    text = str(awkward)
    assert steering(text) == set()
    for shown in (*MARKUP, ESCAPED, r"z<i>\x1b[0m\u202e", r"<b>\x1b[1m\u202e\xff.jsonl"):
        assert shown in text
    coloured = terminal.render(awkward, colour=True)
    own_styles = "\x1b\\[(?:[012]|38;5;16;48;5;[0-9]+)m"
    assert coloured != text and re.sub(own_styles, "", coloured) == text


def test_different_tokens_look_different():
    tokens = [b" ", b"\\x85", b"\x85", b"\n", b"\\n", b"\xe6", b"\xa0"]
    tokens += [sign.encode() for sign in "␣│\x85\xa0\u200b\u0301æ"]
    assert [wording.visible(token) for token in tokens] == [
        *("␣", r"\\x85", r"\x85", r"\n", r"\\n", r"\xe6", r"\xa0"),
        *(r"\u2423", r"\u2502", r"\u0085", r"\u00a0", r"\u200b", "◌\u0301", "æ"),
    ]


@cache
def small_report():
    content = oracles.tokenizer_json(merges=[(b"a", b"b"), (b"ab", b"ab")])
    tok = gputok.load(oracles.TokenizersCase(content).definition)
    corpora = {"one": ["abab"], "two": ["abab東"]}
    return gputok.inspect({"t": tok}, corpora=corpora, text="abab c", sizes=[256, 257])


def test_the_terminal_shows_the_figures():
    lines = [" ".join(line.split()) for line in str(small_report()).splitlines()]
    assert {
        "t byte BPE 258 0",
        "abab │ ␣ c",
        "257 32 99",
        "0 a + b ab a b",
        "1 ab + ab abab",
        "two 1 7 5 2",
        "two t 4 1.75 2.00 3.20 1.55% 0 75.00% 0",
        "size 256 257 258",
        "one 1.00 2.00 4.00",
        "Unused 254 tokens (98.45%) in none of the corpora.",
        "1 256",
    } <= set(lines)


def test_the_charts_are_drawn_to_scale():
    page = Page(small_report().to_html())
    widths = [float(bar["style"][6:-1]) for bar in page.all("i") if "style" in bar]
    assert widths[1] / widths[0] == pytest.approx(1.75 / 4, abs=0.002)
    zero, *_, top = (float(line["y1"]) for line in page.all("line")[:5])  # ticks at 0 to 4
    heights = [4 * (zero - float(point["cy"])) / (zero - top) for point in page.all("circle")[:3]]
    assert heights == pytest.approx([1, 2, 4], abs=0.01)
    assert [float(column["height"]) > 0 for column in page.all("rect")][:5] == [1, 1, 0, 1, 0]


def test_many_unknown_tokens_are_starred():
    content = oracles.tokenizer_json(without=b"z", extra_tokens=["<unk>"], unk_token="<unk>")
    tok = gputok.load(oracles.TokenizersCase(content).definition)
    assert "name*" in str(gputok.inspect({"name": tok}, corpora={"c": ["z"]}))
    assert "name*" not in str(gputok.inspect({"name": tok}, corpora={"c": ["a"]}))
