"""Checks opfuse against ONNX Runtime on random graphs. A seed always gives the same graph.

PYTHONPATH=tests/harness python tests/fuzz/fuzz.py --count 10000 --device cpu --keep failures
"""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from cases import DiscardError
from checks import Check
from generators import GENERATORS
from harness import write_tensors
from operator_graphs import OperatorGraph
from random_graphs import Generator

KINDS = ("operators", "chains", "layers")
SECONDS_PER_GRAPH = 120
PROCESSES = multiprocessing.get_context("spawn")


@dataclass
class Campaign:
    kind: str = "operators"
    device: str = "cpu"
    operators: list | None = None
    keep: Path | None = None

    def case(self, seed):
        if self.kind == "operators":
            return OperatorGraph(seed, self.operators).case()
        return Generator(seed, algebra=self.kind == "layers").case()


@dataclass
class Outcome:
    seed: int
    operators: tuple = ()
    skipped: str | None = None  # Why ONNX Runtime gives no expected result.
    faults: dict = field(default_factory=dict)  # A message for each way that fails.


def summarize(error):
    """The message without the arrays that NumPy prints."""
    message = " ".join(str(error).partition(" ACTUAL: ")[0].split())
    return f"{type(error).__name__}: {message[:400]}"


def try_seed(campaign, seed, folder, way):
    """`way` is shared with the supervisor, and says who is to blame if this process dies."""
    outcome = Outcome(seed)
    try:
        case = campaign.case(seed)
        outcome.operators = case.operators
        check = Check(case, campaign.device, folder)
    except DiscardError as discard:
        outcome.skipped = summarize(discard)
        return outcome
    for name, attempt in check.ways().items():
        way.value = name.encode()
        try:
            attempt()
        except Exception as error:  # One run reports every way that fails.
            outcome.faults[name] = summarize(error)
    if outcome.faults:
        write_tensors(folder / "expected", check.expected, "output")
        flags = [f"--opset {case.upgrade}"] * bool(case.upgrade) + ["--functions"] * case.functions
        (folder / "flags.txt").write_text(" ".join(flags) + "\n")
    return outcome


def serve(campaign, folder, pipe, way):
    while (seed := pipe.recv()) is not None:
        signal.alarm(SECONDS_PER_GRAPH)
        way.value = b""
        try:
            pipe.send(try_seed(campaign, seed, folder, way))
        except Exception as error:  # A generator's own fault must not pass for a crash.
            pipe.send(Outcome(seed, faults={"generate": summarize(error)}))


class Worker:
    """A process that checks one seed at a time, and is replaced when it dies."""

    def __init__(self, campaign, folder):
        self.campaign, self.folder = campaign, folder
        self.way = PROCESSES.RawArray("c", 16)
        self.process = None

    def close(self):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None

    def check(self, seed):
        fresh = self.process is None
        if fresh:
            self.pipe, theirs = PROCESSES.Pipe()
            arguments = self.campaign, self.folder, theirs, self.way
            self.process = PROCESSES.Process(target=serve, args=arguments, daemon=True)
            self.process.start()
            theirs.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        try:
            self.pipe.send(seed)
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            status, self.process = self.process.exitcode, None
        if not fresh:  # An earlier graph may have damaged the heap.
            return self.check(seed)
        if status >= 0:
            raise RuntimeError(f"a worker ended with status {status}")
        death = f"died of {signal.Signals(-status).name}"
        if way := self.way.value.decode():
            return Outcome(seed, faults={way: death})
        return Outcome(seed, skipped=f"ONNX Runtime {death}")


def run_campaign(campaign, seeds, jobs):
    """The outcome of each seed, in order."""
    waiting, outcomes = deque(seeds), []

    def supervise(folder):
        with contextlib.closing(Worker(campaign, folder)) as worker:
            while True:
                try:
                    seed = waiting.popleft()
                except IndexError:
                    return
                outcomes.append(outcome := worker.check(seed))
                if outcome.faults and campaign.keep:
                    shutil.copytree(folder, campaign.keep / str(seed), dirs_exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs) as threads:
        try:
            list(threads.map(supervise, [Path(scratch) / str(job) for job in range(jobs)]))
        finally:
            waiting.clear()
    return sorted(outcomes, key=lambda outcome: outcome.seed)


def report(outcomes):
    """A line for each operator, with its smallest failing graph."""
    failed = sorted((o for o in outcomes if o.faults), key=lambda o: len(o.operators))
    blame = Counter(operator for outcome in failed for operator in outcome.operators)
    suspects = defaultdict(list)
    for outcome in failed:
        suspects[max(outcome.operators, key=blame.get, default="graph")].append(outcome)
    lines = []
    for operator, group in sorted(suspects.items()):
        seeds = " ".join(str(outcome.seed) for outcome in group[:8])
        way, message = next(iter(group[0].faults.items()))
        lines.append(f"{operator}: {len(group)} failed (seeds {seeds}); {way}: {message}")
    skipped = sum(outcome.skipped is not None for outcome in outcomes)
    passed = len(outcomes) - len(failed) - skipped
    totals = f"{passed} passed, {len(failed)} failed, {skipped} that ONNX Runtime cannot run"
    return "\n".join([*lines, totals])


def details(outcomes):
    for outcome in outcomes:
        notes = {"skipped": outcome.skipped} if outcome.skipped else outcome.faults
        for way, message in notes.items():
            yield f"{outcome.seed} {','.join(outcome.operators)} {way}: {message}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, default=KINDS[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    parser.add_argument("--keep", type=Path, help="a folder for failing graphs and all messages")
    parser.add_argument(
        "--operators", nargs="+", choices=GENERATORS, metavar="OP", help="draw only these"
    )
    options = parser.parse_args()
    campaign = Campaign(options.kind, options.device, options.operators, options.keep)
    seeds = range(options.first, options.first + options.count)
    outcomes = run_campaign(campaign, seeds, options.jobs)
    print(report(outcomes))
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
        (options.keep / "messages.txt").write_text("".join(details(outcomes)))
    return any(outcome.faults for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
