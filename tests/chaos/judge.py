"""The verdict, from what the tasks recorded.

An attempt is owed once the broker has acknowledged its publish: a start if it is acknowledged
early, and a run to the end if late. Only what Celery does without headroom too is excused, and
only on the evidence that each rule names.
"""
from collections import defaultdict

from chaos_tasks import LATE, read_acknowledged
from deployment import CAPACITY
from rig import MIB
from witness import RedisStory, receipts

# Redis logs whole seconds, and a process takes a moment to notice that its link is gone.
SLACK = 3
DELAYS = ("pause", "stall", "pause a child of")

POPPED = "lost: kombu popped it, and its worker or link died before it was written to `unacked`"
ACKED_EARLY = "lost: acknowledged early, and its process was killed before the task's first line"
RESTORED = "ran again: kombu restored it from `unacked`"
REPUBLISHED = "ran again: a retry that its task, or kombu, published again"
AT_LEAST_ONCE = "ran again: RabbitMQ delivers at least once"
REDELIVERED = "over capacity: RabbitMQ redelivered it to the worker that had started it"


class Judge:
    """`failures` is a list of sentences. `excused` has, by reason, the evidence of each case."""

    def __init__(self, deployment, faults):
        site = deployment.site
        self.failures = []
        self.excused = defaultdict(list)
        self.runs = site.journal.runs()
        self.owed = read_acknowledged(site.directory)
        self._paths = deployment.paths
        self._faults = sorted(faults, key=lambda fault: fault.start)
        self._receipts = receipts(deployment.workers)
        self._story = None if deployment.broker.node else RedisStory(site.directory)
        self._runs_of = defaultdict(list)
        for run in self.runs:
            self._runs_of[run.id, run.retries].append(run)

        for attempt, name in self.owed.items():
            if not any(name != LATE or not run.killed for run in self._runs_of[attempt]):
                self._judge_loss(attempt, name)
        for attempt in {*self._runs_of, *(self._story.steps if self._story else ())}:
            self._judge_copies(attempt)
        self._judge_capacity()

    def _break_near(self, step, in_pool):
        """The fault that can have cost a worker what was on its way to it, or to its pool."""
        reach, breaks = step.time + SLACK, []
        for fault in self._faults:
            if fault.target not in self._paths.get(step.worker, ()):
                continue
            if fault.start > reach or fault.end + SLACK < step.time:
                continue
            if fault.verb in DELAYS:
                reach = max(reach, fault.end + SLACK)
            elif fault.target == step.worker if in_pool else "child" not in fault.verb:
                breaks.append(fault)
        return min(breaks, key=lambda fault: abs(fault.start - step.time), default=None)

    def _explain_loss(self, attempt, name):
        """Return the reason and the fault; the fault is None if there is no excuse."""
        if story := self._story:
            if story.count(attempt, "popped") < story.count(attempt, "published", "restored"):
                return "it never reached a worker", None
            last = story.steps[attempt][-1:]
            if last and last[0].what == "popped":
                return POPPED, self._break_near(last[0], in_pool=False)
        if name == LATE or not self._receipts[attempt[0]]:
            return "no worker can have dropped it", None
        last = max(self._receipts[attempt[0]], key=lambda step: step.time)
        return ACKED_EARLY, self._break_near(last, in_pool=True)

    def _judge_loss(self, attempt, name):
        reason, fault = self._explain_loss(attempt, name)
        if fault:
            self.excused[reason].append(f"{attempt}: {fault} at {fault.start:.1f}")
        else:
            self.failures.append(f"{name} {attempt} was lost ({reason}): {self._tell(attempt)}")

    def _judge_copies(self, attempt):
        runs, story = len(self._runs_of[attempt]), self._story
        if not story:
            self.excused[AT_LEAST_ONCE] += [str(attempt)] * (runs - 1)
            return
        published, restored, popped = (story.count(attempt, what)
                                       for what in ("published", "restored", "popped"))
        if not runs <= popped <= published + restored or (published > 1 and not attempt[1]):
            self.failures.append(f"{attempt} was copied, and ran {runs} times: "
                                 + self._tell(attempt))
        elif runs > 1:
            reason = RESTORED if restored else REPUBLISHED
            self.excused[reason] += [self._tell(attempt)] * (runs - 1)

    def _was_redelivered(self, run):
        return not self._story and any(
            other.start < run.start and other.worker_pid == run.worker_pid and not other.killed
            for other in self._runs_of[run.id, run.retries])

    def _judge_capacity(self):
        running = defaultdict(list)
        for run in self.runs:
            here = running[run.host] = [run] + [other for other in running[run.host]
                                                if other.end is None or other.end > run.start]
            if sum(other.memory for other in here) <= CAPACITY:
                continue
            words = f"{run.host} at {run.start:.1f}: " + ", ".join(
                f"{other.id}/{other.retries} ({other.memory // MIB}M, {other.worker})"
                for other in here)
            if sum(other.memory for other in here if not self._was_redelivered(other)) <= CAPACITY:
                self.excused[REDELIVERED].append(words)
            else:
                self.failures.append(f"overcommit on {words}")

    def _tell(self, attempt):
        steps = self._story.steps[attempt] if self._story else self._receipts[attempt[0]]
        return f"{attempt} " + ", ".join(f"{step.what} {step.worker} at {step.time:.0f}"
                                         for step in steps)
