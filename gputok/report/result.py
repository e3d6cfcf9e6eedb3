"""What `gputok.inspect` returns."""

import dataclasses
from typing import Any

from gputok.report import page, terminal
from gputok.report.figures import Figures

# Keys may be added within a version. It goes up when one is removed or changes its meaning.
VERSION = 1


class Report(Figures):
    """The figures as attributes. `print` shows them as `gputok inspect` does."""

    def __str__(self) -> str:
        return terminal.render(self)

    def __repr__(self) -> str:
        return f"<Report: {len(self.tokenizers)} tokenizers, {len(self.corpora)} corpora>"

    def to_dict(self) -> dict[str, Any]:
        """What `gputok inspect --json` prints."""
        return {"format": "gputok-inspect", "version": VERSION, **dataclasses.asdict(self)}

    def to_html(self) -> str:
        """A page with charts that needs no other file, no network and no script."""
        return page.render(self)
