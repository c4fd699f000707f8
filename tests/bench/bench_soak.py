"""A million tasks of many sizes, half of which report a retry, so that the ledger remembers them.

What is bounded has filled by the end of the first rounds. Nothing may grow after that.
"""
from rig import MIB
from standins import HOSTS, Standins, mebibytes

ROUNDS = 10
ROUNDS_TO_FILL = 3


def ledger_mebibytes(state):
    return sum(state.memory_usage(key, samples=0) or 0 for key in state.keys("headroom*")) / MIB


def run(bench):
    count = bench.size(100_000, 5_000)
    print(f"\nA soak of {ROUNDS * count:,} tasks")
    with bench.site() as site:
        daemon = site.headroom(HOSTS)
        workers = Standins(bench, site, 100, mode="retries")
        samples = []
        for number in range(1, ROUNDS + 1):
            workers.run_tasks(count, sizes=100)
            daemon.wait_idle()
            samples.append((mebibytes(daemon), ledger_mebibytes(daemon.state)))
            print(f"  {number * count:>9,} tasks: daemon {samples[-1][0]:.1f} MiB, "
                  f"ledger {samples[-1][1]:.1f} MiB", flush=True)
    for what, sizes in zip(("the daemon's memory", "the ledger"), zip(*samples)):
        bench.target(f"{what}, last round over the most in the first {ROUNDS_TO_FILL}",
                     sizes[-1] / max(sizes[:ROUNDS_TO_FILL]), at_most=1.1)
