"""JSON Lines to Megatron files, beside datatrove's tokenizer step and gigatoken's `encode_files`.

    python benchmarks/bulk.py [--peers PYTHON] [--megabytes N] [--output FILE]

PYTHON needs gigatoken, and this Python needs datatrove. Each run is a fresh process with GPT-2's
tokenizer and every core, on a file that is in the page cache. Loading the tokenizer is timed apart.
gputok's time covers reading, encoding, checksums and syncing to disk; datatrove does not sync, and
gigatoken writes nothing. Every timed run's ids are compared with gputok's.
"""

import argparse
import hashlib
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

DATA = Path(os.environ.get("GPUTOK_TEST_DATA") or "~/.cache/gputok-testdata").expanduser()
TOKENIZER = DATA / "vocab/hub/gpt2/tokenizer.json"
EOS = "<|endoftext|>"
PEERS = ["gigatoken", "datatrove"]

Row = dict[str, Any]
# The work to time, and a function from its result to each document's ids without the separator.
Loaded = tuple[Callable[[], Any], Callable[[Any], Iterable[Any]]]


def load_gputok(files: list[str], output: str, workers: int | None) -> Loaded:
    import gputok

    tok = gputok.load(TOKENIZER, device="cpu")
    _ = tok.fingerprint, gputok.pretokenize
    options = {"eos": EOS, "allowed_special": "all", "workers": workers}  # as the peers match it
    return (
        lambda: gputok.pretokenize(files, tok, output, **options),
        lambda _: (ids[:-1] for ids in gputok.TokenDataset(output)),
    )


def load_gigatoken(files: list[str], output: str, workers: int | None) -> Loaded:
    import awkward
    import gigatoken

    tok = gigatoken.Tokenizer(TOKENIZER)

    def documents(rows: Any) -> Iterable[Any]:
        lengths = np.asarray(awkward.num(rows))
        return np.split(np.asarray(awkward.flatten(rows)), np.cumsum(lengths)[:-1])

    return lambda: tok.encode_files(gigatoken.JsonlFileSource(files, field="text")), documents


def load_datatrove(files: list[str], output: str, workers: int | None) -> Loaded:
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    (file,) = map(Path, files)
    reader = JsonlReader(str(file.parent), glob_pattern=file.name)
    # Its default batch of 10,000 documents would take over 10 GB on this corpus.
    options = {"eos_token": EOS, "shuffle_documents": False, "batch_size": 500}
    step = DocumentTokenizer(output, str(TOKENIZER), **options)
    _ = step.tokenizer

    def documents(_: Any) -> Iterable[Any]:
        (path,) = Path(output).glob("*.ds")
        ends = np.fromfile(f"{path}.index", "<i8")
        return (ids[:-1] for ids in np.split(np.fromfile(path, "<u2"), ends[:-1]))

    return lambda: step.run(reader.run()), documents


ENGINES = {"gputok": load_gputok, "gigatoken": load_gigatoken, "datatrove": load_datatrove}


def measure(engine: str, files: list[str], workers: int | None, scratch: str) -> Row:
    with tempfile.TemporaryDirectory(dir=scratch) as output:
        started = time.perf_counter()
        work, documents = ENGINES[engine](files, output, workers)
        loaded, cpu = time.perf_counter(), time.process_time()
        result = work()
        seconds, cpu = time.perf_counter() - loaded, time.process_time() - cpu
        status = Path("/proc/self/status").read_text()
        digest = hashlib.sha256()
        for ids in documents(result) if len(files) == 1 else ():
            digest.update(np.append(ids, -1).astype("<i4") if len(ids) else b"")
    return {
        "engine": engine,
        "version": importlib.metadata.version(engine),
        "workers": workers,
        "input_bytes": sum(map(os.path.getsize, files)),
        "load_seconds": round(loaded - started, 3),
        "seconds": round(seconds, 3),
        "cpu_seconds": round(cpu, 3),
        "peak_mb": round(int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6),
        "ids": digest.hexdigest()[:16] if len(files) == 1 else None,
    }


def in_new_process(python: str, *job: Any) -> Row:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "true"}
    command = [python, __file__, "--measure", json.dumps(job)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(f"{job[0]} failed:\n{done.stderr[-2000:]}")
    row: Row = json.loads(done.stdout.splitlines()[-1])
    print(json.dumps(row), file=sys.stderr)
    return row


def first_megabytes(path: Path, megabytes: int | None, scratch: str) -> str:
    if megabytes is None:
        return str(path)
    copy = Path(scratch, f"first-{megabytes}.jsonl")
    with path.open("rb") as file:
        copy.write_bytes(file.read(megabytes * 10**6) + file.readline())
    return str(copy)


def race(peer: str, file: str, repeats: int, python: str, scratch: str) -> list[Row]:
    """gputok and one peer, in turns."""
    with open(file, "rb") as cached:
        while cached.read(1 << 24):
            pass
    rows = [
        {"cell": peer, **in_new_process(interpreter, engine, [file], None, scratch)}
        for _ in range(repeats)
        for engine, interpreter in (("gputok", sys.executable), (peer, python))
    ]
    if len({row["ids"] for row in rows}) != 1:
        raise SystemExit(f"{peer}'s ids differ from gputok's, so the times mean nothing.")
    return rows


def run_all(arguments: argparse.Namespace, scratch: str) -> list[Row]:
    corpus, rows = DATA / "corpora/code.jsonl", []
    file = first_megabytes(corpus, arguments.megabytes, scratch)
    if "gigatoken" in arguments.against:
        rows += race("gigatoken", file, arguments.repeats, arguments.peers, scratch)
    if "datatrove" in arguments.against:  # once, because it takes minutes
        share = arguments.datatrove_megabytes
        start = first_megabytes(corpus, share, scratch) if share else file
        rows += race("datatrove", start, 1, sys.executable, scratch)
    for copies in dict.fromkeys((1, arguments.copies)):
        row = in_new_process(sys.executable, "gputok", [file] * copies, 2, scratch)
        rows.append({"cell": "memory", **row})
    return rows


def summarize(rows: list[Row]) -> None:
    rates: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        if row["cell"] != "memory":
            rate = row["input_bytes"] / 1e6 / row["seconds"]
            rates.setdefault((row["cell"], row["engine"]), []).append(rate)
    for (cell, engine), values in rates.items():
        median = statistics.median(values)
        ratio = statistics.median(rates[cell, "gputok"]) / median
        beside = "" if engine == "gputok" else f"; gputok is {ratio:.2f} times this"
        print(f"{engine:10} {median:7.1f} MB/s ({min(values):.1f} to {max(values):.1f}){beside}")
    for row in rows:
        if row["cell"] == "memory":
            print(f"two workers, {row['input_bytes'] / 1e6:,.0f} MB: peak {row['peak_mb']} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", default=sys.executable, help="a Python that has gigatoken")
    parser.add_argument("--against", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--megabytes", type=int, help="use only the start of the corpus")
    parser.add_argument("--datatrove-megabytes", type=int, help="the same, for the slow peer")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--copies", type=int, default=10, help="of the input, for peak memory")
    parser.add_argument("--scratch", help="a folder on the disk to write to")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/bulk.json")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*json.loads(arguments.measure))))
        return
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        rows = run_all(arguments, scratch)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    hardware = {"cpu": next(models, platform.machine()), "cores": len(os.sched_getaffinity(0))}
    versions = {"python": platform.python_version(), "numpy": np.__version__}
    report = {"hardware": hardware, "versions": versions, "rows": rows}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(report, indent=1) + "\n")
    summarize(rows)


if __name__ == "__main__":
    main()
