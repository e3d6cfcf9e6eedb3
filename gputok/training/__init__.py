"""Training vocabularies: count the distinct pieces of a corpus, then learn merges from them."""

from gputok.training.run import train

__all__ = ["train"]
