"""Times contenders side by side, and prints how they compare."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

#: The pause before each run, as between an agent's turns.
PAUSE_SECONDS = 0.02
_ROUNDS = 5

#: Does the work once, and returns the seconds that count.
Sample = Callable[[], float]


@dataclass
class Timing:
    p50: float
    p99: float


def timed(work: Callable[[], str], expected: str, per: int = 1) -> Sample:
    """A run whose output is wrong must not count as a fast one."""

    def sample() -> float:
        started = time.perf_counter()
        output = work()
        seconds = time.perf_counter() - started
        if output.strip() != expected:
            raise RuntimeError(f"expected {expected!r}, got {output[:200]!r}")
        return seconds / per

    return sample


def printing(run: Callable[[str], str], code: str, expected: str = "1", per: int = 1) -> Sample:
    return timed(partial(run, code), expected, per)


def compare(title: str, contenders: dict[str, Sample], runs: int, warm_up: int = 3) -> dict[str, Timing]:
    """Contenders take turns in blocks, so that a change in the machine's mood reaches them all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for sample in contenders.values():
        for _ in range(warm_up):
            sample()
    rounds = min(_ROUNDS, runs)
    for _ in range(rounds):
        for name, sample in contenders.items():
            for _ in range(runs // rounds):
                time.sleep(PAUSE_SECONDS)
                samples[name].append(sample())
    timings = {
        name: Timing(statistics.median(all), sorted(all)[math.ceil(len(all) * 0.99) - 1])
        for name, all in samples.items()
    }
    print(f"\n{title} ({runs} runs)")
    first = next(iter(timings.values()))
    for name, timing in timings.items():
        print(
            f"  {name:<26} p50 {timing.p50 * 1e3:10.4f} ms   p99 {timing.p99 * 1e3:10.4f} ms"
            f"   {timing.p50 / first.p50:8.2f}x",
            flush=True,
        )
    return timings


class Targets:
    def __init__(self) -> None:
        self.missed = 0

    def at_least(self, what: str, measured: float, target: float) -> None:
        self._report(what, measured, f"at least {target:g}", measured >= target)

    def at_most(self, what: str, measured: float, target: float) -> None:
        self._report(what, measured, f"at most {target:g}", measured <= target)

    def faster(self, timings: dict[str, Timing], peer: str, target: float) -> None:
        self.at_least(f"times faster than {peer}", timings[peer].p50 / timings["toolcell"].p50, target)

    def _report(self, what: str, measured: float, target: str, is_met: bool) -> None:
        self.missed += not is_met
        print(f"  {'met   ' if is_met else 'MISSED'} {what}: {measured:.2f} (target: {target})", flush=True)


WORKLOADS: dict[str, Callable[[Targets], None]] = {}


def workload(function: Callable[[Targets], None]) -> Callable[[Targets], None]:
    WORKLOADS[function.__name__] = function
    return function
