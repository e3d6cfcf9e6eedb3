"""What tokenizers do to a text and to corpora, as figures and as pages for people."""

from gputok.report.inspection import inspect

__all__ = ["inspect"]
