"""Timing, memory and tables."""

import ctypes
import gc
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

Work = Callable[[], Any]
Row = dict[str, str]
# A child's peak starts from its parent's size, so a small parent goes in between.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(done.returncode)
"""


def best_times(*works: Work, seconds: float = 1.5, least: int = 3) -> list[float]:
    """Each one's best time. They take turns, so that a slow spell of the machine hits them all."""
    times: list[list[float]] = []
    while len(times) < least or sum(map(sum, times)) < seconds:
        times.append([timed(work) for work in works])
    return [min(column) for column in zip(*times, strict=True)]


def timed(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def with_memory(work: Work) -> tuple[Any, float]:
    """The result, and how many bytes the process's resident memory rose by at its peak."""

    def resident(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = resident("VmRSS")
    return work(), resident("VmHWM") - before


def time_and_memory(*words: str, status: int = 0) -> tuple[float, float]:
    """Runs Python with these arguments, and returns its seconds and its peak in bytes."""
    command = [sys.executable, "-c", MEASURE, sys.executable, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    seconds, peak = map(float, done.stdout.split())
    return seconds, peak


def row(case: str, times: Iterable[float], memory: Iterable[float]) -> Row:
    """The usual columns, from pgfsl's figure and then the peer's."""
    ours, peer = times
    return {
        "Case": case,
        "pgfsl": duration(ours),
        "Peer": duration(peer),
        "Ratio": f"{peer / ours:.{1 if peer / ours > 9.99 else 2}f}",
        "Memory, MB": " / ".join(f"{size / 1e6:,.0f}" for size in memory),
    }


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def print_table(title: str, rows: Iterable[Row]) -> None:
    columns: list[str] = []
    for cells in rows:
        if not columns:
            columns = list(cells)
            print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        print(f"| {' | '.join(cells.get(column, '') for column in columns)} |", flush=True)


def machine() -> str:
    name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    features = torch.backends.cpu.get_cpu_capability()
    return f"{name[0]} ({features}), {torch.get_num_threads()} threads, torch {torch.__version__}"
