"""Batches for a training loop, straight from raw text.

    a thread per source   reads this rank's share, and shuffles it a block at a time    shares.py
    the planning thread   encodes, and mixes the sources into windows of documents      mixing.py
                          plans each window's rows from lengths alone                   rows.py
    the packing thread    fills batches with the ids, wherever those are                batches.py

No window depends on the one before it, so a place in the stream is only each source's cursor at
the start of a window, and a row of that window.
"""

from gputok.loader.collator import Collator
from gputok.loader.token_loader import TokenLoader

__all__ = ["Collator", "TokenLoader"]
