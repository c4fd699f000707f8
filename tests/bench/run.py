"""Runs the benchmarks: each bench_NAME.py here has a function run(bench).

    run.py [--runs N] [--quick] [NAME...]

Exits with 1 if a figure misses its target.
"""
import argparse
import contextlib
import importlib
import os
import resource
import statistics
import sys
from pathlib import Path

from rig import Site, programs
from rig.rabbitmq import Node, private_node


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cpu_ticks():
    """The ticks so far in which this machine had work, and those of them that its host withheld."""
    with open("/proc/stat") as stat:
        user, nice, system, _, _, irq, softirq, stolen = map(int, stat.readline().split()[1:9])
    return user + nice + system + irq + softirq + stolen, stolen


@contextlib.contextmanager
def noting_stolen_time(shares):
    """A virtual machine's neighbours can slow one peer's run and spare the next."""
    wanted_before, stolen_before = cpu_ticks()
    yield
    wanted, stolen = cpu_ticks()
    shares.append((stolen - stolen_before) / max(wanted - wanted_before, 1))


class Bench:
    def __init__(self, runs, quick, stack):
        self.runs = runs
        self.quick = quick
        self.build = programs.headroom().parent
        self.missed = []
        self._stack = stack
        self._samples = {}
        self._node = Node.kept()

    def size(self, full, quick):
        """--quick only shows that a benchmark works."""
        return quick if self.quick else full

    def site(self, kind="redis"):
        """`with bench.site(kind) as site`. One RabbitMQ serves a whole module."""
        if kind == "rabbitmq" and not self._node:
            self._node = self._stack.enter_context(private_node())
        return Site.private(kind, self._node)

    def compare(self, title, peers, unit=""):
        """Call each of {name: function} in turn, several times over; print and return the medians.

        A function returns a number in `unit`, or {unit: number} for several figures.
        """
        print(f"\n{title}", flush=True)
        samples = self._samples = {name: [] for name in peers}
        stolen = []
        for _ in range(self.runs):
            for name, function in peers.items():
                with noting_stolen_time(stolen):
                    result = function()
                samples[name].append(result if isinstance(result, dict) else {unit: result})
        medians = {name: self._report(name, results) for name, results in samples.items()}
        print(f"  CPU time stolen from a run: {min(stolen):.0%} to {max(stolen):.0%}", flush=True)
        return {name: found.get(unit, found) for name, found in medians.items()}

    def ratio(self, name, peer, unit="tasks/s"):
        """Of the last compare(): the median of each round's ratio, since a shared machine's speed
        changes from one round to the next by more than the peers differ."""
        rounds = zip(self._samples[name], self._samples[peer])
        return statistics.median(ours[unit] / theirs[unit] for ours, theirs in rounds)

    def measure(self, title, function, unit=""):
        """compare(), for headroom alone."""
        return self.compare(title, {"headroom": function}, unit)["headroom"]

    def _report(self, name, results):
        medians = {}
        for unit in results[0]:
            values = [result[unit] for result in results]
            median = medians[unit] = statistics.median(values)
            print(f"  {name:<36}{figure(median):>12} {unit:<24} "
                  f"({figure(min(values))} to {figure(max(values))})", flush=True)
            name = ""
        return medians

    def target(self, what, value, at_least=None, at_most=None):
        """Print a figure or a ratio, and judge it if it has a bound."""
        verdict = ""
        if at_least is not None or at_most is not None:
            met = value <= at_most if at_least is None else value >= at_least
            bound = f"at most {at_most:,}" if at_least is None else f"at least {at_least:,}"
            verdict = f" {bound}: {'met' if met else 'MISSED'}"
            if not met:
                self.missed.append(what)
        print(f"  => {what}: {figure(value)}{verdict and ';'}{verdict}", flush=True)


def main():
    known = sorted(path.stem[len("bench_"):] for path in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description="Run benchmarks: " + ", ".join(known))
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="one small run of each")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark {', '.join(unknown)}; there are: {', '.join(known)}")

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    runs = 1 if options.quick else options.runs
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; medians of {runs} runs")
    missed = []
    for name in options.names or known:
        with contextlib.ExitStack() as stack:
            bench = Bench(runs, options.quick, stack)
            importlib.import_module(f"bench_{name}").run(bench)
            missed += [f"{name}: {what}" for what in bench.missed]
    print("\n" + "\n".join(f"MISSED {what}" for what in missed) if missed else "\nAll targets met.")
    return 1 if missed and not options.quick else 0


if __name__ == "__main__":
    sys.exit(main())
