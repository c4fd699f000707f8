"""The faults: a plan that follows from the seed, and the storm that carries it out."""
import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from deployment import DOOMED, WORKERS
from rig import Journal, wait_until
from rig.agent import family

MEAN_GAP = 1.3
PATIENCE = 15  # for a worker to start, or to shut down warmly

BRIEF = [0.1, 0.5, 1, 2]
ANY = BRIEF * 2 + [4, 7, 12]  # past a leader's lock, and past the silence that closes a worker

# lost_after counts from the start of a leader's term. So the schedulers are spared in every other
# spell of this many faults, or the leases of dead workers would never end, and nothing would run.
SPELL = 25


@dataclass
class Fault:
    verb: str
    target: str
    seconds: float = 0
    gap: float = 0  # before it
    start: float = 0
    end: float = 0

    def __str__(self):
        return f"{self.verb} {self.target}" + (f" for {self.seconds:g} s" if self.seconds else "")


def _kinds(deployment, spare_schedulers):
    """Weight, verbs, targets and durations. What stops everything is rare, so that work goes on."""
    def links(*prefixes):
        return [name for name in deployment.links if name.startswith(prefixes)]
    kinds = [(7, ["kill", "pause"], ["door1", "door2"], BRIEF),
             (5, ["cut", "stall"], links("door"), BRIEF),
             (8, ["kill", "pause"], ["agent"], ANY),
             (16, ["kill", "kill", "pause", "pause", "stop"], WORKERS, ANY),
             (12, ["cut", "stall"], links(*WORKERS), ANY),
             (14, ["kill a child of", "kill a child of", "pause a child of"], WORKERS, BRIEF)]
    if not spare_schedulers:
        kinds += [(45, ["kill", "kill", "pause", "stop"], ["scheduler1", "scheduler2"], ANY),
                  (25, ["cut", "stall"], links("scheduler"), ANY)]
        kinds += [(10, ["kill", "pause"], [server], BRIEF + [5])
                  for server in ("redis", "rabbitmq") if server in deployment.processes]
    return kinds


def plan(deployment, count, seed):
    chance = random.Random(seed)
    faults = []
    for number in range(count - 1):
        kinds = _kinds(deployment, spare_schedulers=number // SPELL % 2)
        _, *choices = chance.choices(kinds, [weight for weight, *_ in kinds])[0]
        faults.append(Fault(*map(chance.choice, choices), gap=chance.uniform(0, 2 * MEAN_GAP)))
    faults.insert(chance.randrange(count // 2 + 1), Fault("kill for good", DOOMED))
    return faults


class Storm:
    """Faults overlap, but a target suffers one at a time. `past` has those that have begun."""

    def __init__(self, deployment):
        self.past = []
        self._deployment = deployment
        self._journal = deployment.site.journal
        self._busy = {name: threading.Lock() for name in [*deployment.processes, *deployment.links]}

    def blow(self, faults, report):
        with ThreadPoolExecutor(64) as pool:
            pending = []
            for fault in faults:
                time.sleep(fault.gap)
                # A broker that is starting takes long, and faults would be wasted meanwhile.
                with self._busy[self._deployment.broker.kind]:
                    pending.append(pool.submit(self._inflict, fault))
                self.supervise()
                report(fault)
            for future in pending:
                future.result()

    def supervise(self):
        """Restart the workers that Celery has given up on, as a service manager would."""
        for name, process in self._deployment.processes.items():
            if name == DOOMED or not self._busy[name].acquire(blocking=False):
                continue
            try:
                if not process.alive:
                    assert name in WORKERS, f"{name} ended by itself:\n{process.log[-3000:]}"
                    self.past.append(Fault("exit of", name, start=time.time(), end=time.time()))
                    self._end(process)
                    process.launch()
            finally:
                self._busy[name].release()

    def _inflict(self, fault):
        target = {**self._deployment.processes, **self._deployment.links}[fault.target]
        action = {"kill": self._kill, "stop": self._stop, "pause": self._pause, "cut": self._cut,
                  "stall": self._stall, "kill a child of": self._kill_child,
                  "pause a child of": self._pause_child, "kill for good": self._end}[fault.verb]
        with self._busy[fault.target]:
            fault.start = time.time()
            self.past.append(fault)
            with action(target) or contextlib.nullcontext():
                time.sleep(fault.seconds)
            fault.end = time.time()

    def _end(self, process):
        process.kill()
        # A task may have begun while the signal was on its way.
        self._journal.note_death(worker_pid=process.pid)

    @contextlib.contextmanager
    def _kill(self, process):
        self._end(process)
        yield
        process.launch()
        if process is self._deployment.processes[self._deployment.broker.kind]:
            process.wait_ready()

    def _stop(self, process):
        process.signal(signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            process.wait(PATIENCE)
        return self._kill(process)

    @contextlib.contextmanager
    def _pause(self, process):
        process.pause()
        yield
        process.resume()

    @contextlib.contextmanager
    def _cut(self, link):
        link.cut()
        yield
        link.restore()

    @contextlib.contextmanager
    def _stall(self, link):
        link.stall()
        yield
        link.restore()

    def _stop_child(self, worker):
        """Pause a pool child, a busy one if there is one. Return its pid, or None."""
        journal = Journal(self._journal.directory)
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: journal.is_ready(worker.pid), timeout=PATIENCE)
        pids = family(worker.pid)[1:]
        busy = [run.pid for run in journal.runs() if run.end is None and run.pid in pids]
        return _signal([*busy, *pids, None][0], signal.SIGSTOP)

    def _kill_child(self, worker):
        if pid := self._stop_child(worker):
            self._journal.note_death(pid=pid)
            _signal(pid, signal.SIGKILL)
            self._journal.note_death(pid=pid)

    @contextlib.contextmanager
    def _pause_child(self, worker):
        pid = self._stop_child(worker)
        yield
        _signal(pid, signal.SIGCONT)


def _signal(pid, number):
    with contextlib.suppress(ProcessLookupError):
        if pid:
            os.kill(pid, number)
            return pid
    return None
