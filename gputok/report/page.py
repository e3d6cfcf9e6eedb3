"""A report as one HTML file."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from importlib import resources

from gputok.report import charts, wording
from gputok.report.figures import Figures, Piece, Token, TokenizerFigures
from gputok.report.markup import Content, Markup, tag
from gputok.report.wording import Table, plain, visible

# The policy makes the browser refuse any script and any request, whatever the page holds.
_HEAD = Markup(
    '<meta charset="utf-8">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)
_TITLE = "Tokenizer report"
_TINTS = 4
_MEASURES: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "bytes_per_token": ("Bytes per token", wording.number),
    "tokens_per_word": ("Tokens per word", wording.number),
    "relative_cost": ("Relative cost", wording.number),
    "vocabulary_used": ("Vocabulary used", wording.share),
    "unknown_rate": ("Unknown tokens", wording.share),
    "fallback_rate": ("Fallback tokens", wording.share),
}


def render(figures: Figures) -> str:
    parts = {
        "Text": _text(figures),
        "Corpora": _corpora(figures),
        "Vocabulary size": _sizes(figures),
        "Warnings": _warnings(figures),
        "Token lengths": _lengths(figures),
    }
    links, sections = [], []
    for title, part in parts.items():
        if content := list(part):
            anchor = title.lower().replace(" ", "-")
            links.append(tag("a", title, href=f"#{anchor}"))
            sections.append(tag("section", tag("h2", title), content, id=anchor))
    style = Markup(resources.files("gputok.report").joinpath("page.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", _TITLE), tag("style", style))
    opening = [tag("h1", _TITLE), tag("nav", links), _table(wording.tokenizers_table(figures))]
    document = tag("html", head, tag("body", opening, sections), lang="en")
    return f"<!doctype html>\n{document.source}\n"


def _note(text: str) -> Markup:
    return tag("p", text, class_="note")


def _name(one: TokenizerFigures, *note: Content) -> Markup:
    return tag("h3", tag("bdi", plain(one.name)), note)


def _table(table: Table) -> Markup:
    def cells(element: str, row: list[str]) -> Iterator[Markup]:
        for at, text in enumerate(row):
            if at < table.labels:
                yield tag(element, tag("bdi", text))
            else:
                yield tag(element, text, class_="number")

    rows = (tag("tr", cells("td", row), class_="first" if row[0] else "") for row in table.rows)
    head = tag("thead", tag("tr", cells("th", table.header)))
    return tag("div", tag("table", head, tag("tbody", rows)), class_="scroll")


def _folded(summary: str, *content: Content) -> Markup:
    return tag("details", tag("summary", summary), content)


def _token(token: Token, text: str, tint: int | None, *below: Content) -> Markup:
    colour = "" if tint is None else f" {charts.series(tint % _TINTS)}"
    # Right-to-left letters must not move other tokens, nor turn an escape around.
    shown = tag("bdo", text, dir="ltr") if "\\" in text else tag("bdi", text, dir="ltr")
    return tag("span", shown, below, class_=f"token{colour}", title=f"id {token.id}")


def _symbols(tokens: Iterable[Token], marked: int | None = None) -> Markup:
    shown = (_token(t, visible(t.data), 1 if at == marked else None) for at, t in enumerate(tokens))
    return tag("span", shown, class_="group")


def _text(figures: Figures) -> Iterator[Content]:
    if figures.text is not None:
        yield _note(
            "Each box is a token and its id. A line joins the tokens of one piece, which no merge "
            f"crosses. {wording.SPACE} is a space, and \\xNN is a part of a character."
        )
    for one in figures.tokenizers:
        if one.pieces is None:
            continue
        tints = itertools.count()
        yield _name(one, tag("small", wording.text_summary(one.pieces)))
        pieces = (
            [_token(t, visible(t.data), next(tints), tag("small", str(t.id))) for t in piece.tokens]
            for piece in one.pieces
        )
        yield tag("div", (tag("span", p, class_="group piece") for p in pieces), class_="tokens")
        if merged := wording.merged_pieces(one.pieces):
            yield _folded("Merges, step by step", tag("div", map(_steps, merged), class_="steps"))


def _steps(piece: Piece) -> Markup:
    rows: list[tuple[str, Content]] = []
    if wording.is_short(piece):
        rows.append(("rank", _symbols(piece.symbols)))
    for merge, left, right, symbols in wording.replay(piece):
        pair: Content = [_symbols([left, right]), " \u2192 ", _symbols([merge.token], 0)]
        rows.append((f"{merge.rank:,}", _symbols(symbols, merge.position) if symbols else pair))
    cells = (tag("tr", tag("td", rank, class_="number"), tag("td", step)) for rank, step in rows)
    return tag("div", tag("table", cells), class_="scroll")


def _corpora(figures: Figures) -> Iterator[Content]:
    if not figures.corpora:
        return
    yield _table(wording.corpora_table(figures))
    yield _note(
        "More bytes per token means fewer tokens for the same text. A fallback token is raw "
        "bytes, not characters. A round trip fails if a document does not decode to itself."
    )
    yield from map(_note, wording.usage_notes(figures))
    yield charts.legend({n: plain(one.name) for n, one in enumerate(figures.tokenizers)})
    yield tag("div", _bar_charts(figures), class_="charts")
    yield _table(wording.usage_table(figures))
    if (failures := wording.failures_table(figures)).rows:
        yield _folded("Where round trips first fail", _table(failures))


def _bar_charts(figures: Figures) -> Iterator[Markup]:
    for key, (title, label) in _MEASURES.items():
        groups = []
        for at, corpus in enumerate(figures.corpora):
            members = []
            for one in figures.tokenizers:
                value = getattr(one.corpora[at], key)
                star = wording.star(one.corpora[at]) if label is wording.number else ""
                members.append((plain(one.name), value or 0, label(value) + star))
            groups.append((plain(corpus.name), members))
        all_zero = not any(value for _, members in groups for _, value, _ in members)
        if not all_zero and (key != "relative_cost" or len(groups) > 1):
            yield charts.figure(title, charts.bars(groups))


def _sizes(figures: Figures) -> Iterator[Content]:
    if not (curved := wording.with_curves(figures)):
        return
    yield _note("Bytes per token when a BPE vocabulary keeps only its earliest merges.")
    numbered = enumerate(figures.tokenizers)
    yield charts.legend({n: plain(one.name) for n, one in numbered if one.corpora[0].curve})
    drawn = []
    for at, corpus in enumerate(figures.corpora):
        lines = [
            (number, plain(one.name), [(point.size, point.bytes_per_token or 0) for point in curve])
            for number, one in enumerate(figures.tokenizers)
            if (curve := one.corpora[at].curve)
        ]
        drawn.append(charts.figure(plain(corpus.name), charts.curves("vocabulary size", lines)))
    yield tag("div", drawn, class_="charts")
    yield _folded("As tables", ([_name(one), _table(wording.curve_table(one))] for one in curved))


def _warnings(figures: Figures) -> Iterator[Content]:
    for one in figures.tokenizers:
        entries = []
        for finding in wording.findings(one):
            examples = (
                tag("span", (_token(t, wording.example(t), n) for n, t in enumerate(tokens)))
                for tokens in finding.examples
            )
            entries.append(tag("dt", finding.title))
            entries.append(tag("dd", finding.sentence, tag("div", examples, class_="tokens")))
        yield [_name(one), tag("dl", entries)]


def _lengths(figures: Figures) -> Iterator[Content]:
    yield _note(
        "How many tokens have each length. For bits per byte, the JSON report has every id's "
        "length as byte_lengths."
    )
    drawn = (
        charts.figure(plain(one.name), charts.columns("bytes", number, wording.length_counts(one)))
        for number, one in enumerate(figures.tokenizers)
    )
    yield tag("div", drawn, class_="charts")
    yield _folded("As a table", _table(wording.lengths_table(figures)))
