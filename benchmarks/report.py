"""Rewrites the figures in docs/performance.md and the README from the raw rows.

    python benchmarks/report.py

A figure is what stands between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import re
from pathlib import Path

import chart
import figures
import job_figures
from results import RESULTS, cells, read

ROOT = Path(__file__).parents[1]
FIGURES = figures.FIGURES | job_figures.FIGURES


def main() -> None:
    def rewritten(match: re.Match[str]) -> str:
        try:
            return f"{match[1]}\n{FIGURES[match[2]]()}\n{match[3]}"
        except FileNotFoundError:  # that suite has not been run
            return match[0]

    block = re.compile(r"(<!-- figures: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        page.write_text(block.sub(rewritten, page.read_text("utf-8")), "utf-8")
    if (RESULTS / "first-pass.json").exists():
        cores = read("first-pass")["hardware"]["cores"]
        title = f"Encoding text that is new to the tokenizer, on {cores} CPU cores (MB/s)"
        (ROOT / "docs" / "first-pass.svg").write_text(chart.draw(cells("first-pass"), title))


if __name__ == "__main__":
    main()
