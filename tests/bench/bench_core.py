"""Placement alone, with no broker: see core_bench.c."""
import subprocess


def run(bench):
    def figures():
        command = [bench.build / "bench/core_bench", *bench.size([], ["20000"])]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return {name: float(value) for name, value in map(str.split, lines.splitlines())}

    found = bench.measure("The core, with 1,000 hosts and 200 classes", figures)
    rate = found["placements_per_second"]
    bench.target("placements a second", rate, at_least=200_000)
    bench.target("speed with ten times the backlog / usual speed (0.9 allows for noise)",
                 found["placements_per_second_long_backlog"] / rate, at_least=0.9)
    bench.target("memory use when saturated", found["memory_use"], at_least=0.9)
