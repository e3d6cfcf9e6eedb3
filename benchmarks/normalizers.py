"""The native normalizers against tokenizers and sentencepiece, on one core.

    python benchmarks/normalizers.py

Both take a `str` a call. Ours gives UTF-8, as it does inside the encoder, and the peers a `str`.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gputok.compiler.normalizers import compile_normalizers

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import data
from support.normalizers import chain


def speed(function: Callable[[str], object], documents: Sequence[str], runs: int) -> float:
    """The best of the runs, in MB of input a second."""
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        for text in documents:
            function(text)
        seconds.append(time.perf_counter() - start)
    return sum(len(text.encode()) for text in documents) / min(seconds) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=2_000_000, help="taken from each corpus")
    size = parser.parse_args().bytes
    print("chain\tcorpus\tapply MB/s\tpeer MB/s\tratio\tis_normal MB/s, on normal text")
    for name in ("NFC", "NFKC", "bert", "t5", "t5.model", "llama", "clip"):
        ours, peer = compile_normalizers(chain(name).ours), chain(name).oracle
        for corpus in ("prose", "multilingual", "cjk"):
            documents = data.sample(corpus, size)
            results = [ours.apply_to_utf8(text).decode() for text in documents]
            if results != [peer(text) for text in documents]:
                sys.exit(f"{name} differs from its peer on {corpus}")
            fast, slow = speed(ours.apply_to_utf8, documents, 5), speed(peer, documents, 1)
            check = f"{speed(ours.is_normal, results, 5):.0f}" if name.startswith("NF") else ""
            print(f"{name}\t{corpus}\t{fast:.0f}\t{slow:.1f}\t{fast / slow:.0f}\t{check}")


if __name__ == "__main__":
    main()
