"""Slurm as a scheduler, through scontrol, squeue and scancel."""

import os
import pwd
import re
import threading
import time
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from fleethealth.consumers.controller.backends import slurm_jobs
from fleethealth.consumers.controller.backends.scheduler import REASON_PREFIX, Node, Refused, Sighting, Workload
from fleethealth.consumers.controller.backends.slurm_commands import Call, batches, one_line, understanding
from fleethealth.consumers.controller.backends.slurm_jobs import Job
from fleethealth.consumers.controller.backends.slurm_states import REPLACEABLE_REASON
from fleethealth.consumers.controller.backends.slurm_survey import Survey
from fleethealth.schemas import settings as schema
from fleethealth.schemas.control import WorkMove
from fleethealth.schemas.errors import BadInput, Unavailable, shown
from fleethealth.schemas.host_ranges import expand
from fleethealth.schemas.load_jobs import LOAD_PREFIX

_MAX_COMMENT_CHARS = 16_000
_MAX_SIGNALS_KEPT = 50_000
_LATE_SECONDS = 60  # a job that outlives the time it was given by this much did not end of the signal
_JOB_ID = re.compile(r"[1-9][0-9]{0,8}")


class _Signal(NamedTuple):
    by_seconds: float
    stays: bool
    restarts: str


class Slurm:
    def __init__(self, settings: schema.Scheduler) -> None:
        self._settings = settings
        self._survey = Survey()
        self._comment_locks = [threading.Lock() for _ in range(64)]
        self._signals: dict[tuple[str, str], _Signal] = {}  # those sent, by job and start
        self._signals_lock = threading.Lock()

    def node(self, name: str) -> Node | None:
        call = Call(self._settings)
        record = call.node_record(name)
        return self._survey.node(call, record) if record else None

    def survey(self) -> dict[str, Sighting]:
        return self._survey.take(Call(self._settings))

    def close(self) -> None:
        """Nothing is kept running."""

    def workloads(self, node: str) -> list[Workload]:
        call = Call(self._settings)
        if call.node_record(node) is None:
            return []
        # Not the restart count for a uid: a requeued run that is still leaving already shows the next run's.
        return [
            Workload(
                job.id, job.array, is_leaving=not job.is_staying, uid=job.start, shares_job_name=job.task.isdecimal()
            )
            for job in _jobs(call, f"--nodelist={node}")
            if job.holds_nodes and not _is_our_test(job)
        ]

    def job_size(self, workload: Workload) -> int:
        call = Call(self._settings)
        if (job := _run_of(call, workload)) is None or not job.holds_nodes:
            return 0
        with understanding("squeue"):
            return len({host for part in _parts(call, job) for host in expand(part.nodes)})

    def why_it_must_stay(self, workload: Workload) -> str | None:
        call = Call(self._settings)
        job = _run_of(call, workload)
        return _why_it_must_stay(job, _parts(call, job)) if job and job.is_staying else None

    def cordon(self, node: Node, state: str, reason: str) -> None:
        call = Call(self._settings)
        # Slurm has no conditional write. A last look narrows the gap in which a person's reason could be lost.
        if (record := call.node_record(node.name)) is None:
            raise Unavailable(f"Slurm has no node {shown(node.name)}")
        now = self._survey.node(call, record)
        if now.cordon == "theirs" and (node.cordon, node.note) != (now.cordon, now.note):
            raise Unavailable(f"someone else has now cordoned {node.name}: {shown(now.note)}")
        if record.flags & {"ALLOCATED", "MIXED"} and record.flags & {"POWERING_UP", "POWERED_DOWN"}:
            raise Unavailable(f"{node.name} is powering up for a job, which Slurm would end if it were drained now")
        note = one_line(f"{REASON_PREFIX} {state}: {reason}")
        # scontrol strips one quote from each end.
        call.run("scontrol", "update", f"nodename={node.name}", "state=drain", f'reason="{note}"')

    def uncordon(self, node: Node) -> None:
        call = Call(self._settings)

        def flags_if_ours() -> frozenset[str]:
            record = call.node_record(node.name)
            return record.flags if record and self._survey.node(call, record).cordon == "ours" else frozenset()

        if node.cordon != "ours" or not (flags := flags_if_ours()):
            return
        if "INVALID_REG" in flags:
            raise Unavailable(
                f"Slurm will not resume {node.name}, which has registered with less than slurm.conf gives it "
                "(INVALID_REG); fix that, and restart its slurmd"
            )
        if "REBOOT_ISSUED" in flags:
            raise Unavailable(f"Slurm is rebooting {node.name}, which can be resumed once it is back")
        # A resume would also cancel a reboot that someone has asked for, and cut a power-down short.
        state = "resume" if flags & {"DOWN", "FAIL"} else "undrain"
        try:
            call.run("scontrol", "update", f"nodename={node.name}", f"state={state}")
        except Unavailable:
            if flags_if_ours():
                raise
        with suppress(Unavailable):  # the cordon is lifted all the same
            if (record := call.node_record(node.name)) and record.has_our_stale_reason:
                call.run("scontrol", "update", f"nodename={node.name}", f"reason={REPLACEABLE_REASON}")

    def ask_to_checkpoint(self, workload: Workload, by: datetime, *, may_cancel: bool) -> WorkMove | None:
        call = Call(self._settings)
        # scancel retries for over a minute on a job that is starting or completing.
        if (job := _run_of(call, workload)) is None or job.state != "RUNNING":
            return None
        parts = _parts(call, job)
        try:
            if (wish := slurm_jobs.wish_of(parts, self._settings)) is None:
                return None
            risk = _risk_of_a_signal(call, parts, wish, may_cancel=may_cancel)
        except BadInput as error:
            self.tell(workload, "NotSignalled", str(error))
            return None
        if risk:
            self.tell(workload, "NotSignalled", risk)
            return None
        with self._signals_lock:
            self._signals[job.whole, job.start] = _Signal(by.timestamp(), wish.stays, job.restarts)
            if len(self._signals) > _MAX_SIGNALS_KEPT:
                del self._signals[next(iter(self._signals))]
        scope = [] if wish.to == "steps" else [f"--{wish.to}"]
        call.run("scancel", f"--signal={wish.signal}", *scope, job.whole, harmless="Invalid job id|already complet")
        return "checkpoint"

    def rescue(self, workload: Workload) -> WorkMove | None:
        call = Call(self._settings)
        while (job := _run_of(call, workload)) and (sent := self._signals.get((job.whole, job.start))):
            # The script of a heterogeneous job is its first part's.
            parts = _parts(call, job)
            script = next((part for part in parts if part.id == job.leader), job)
            is_late = script.end.isdecimal() and float(script.end) > sent.by_seconds + _LATE_SECONDS
            if is_late or job.restarts != sent.restarts or not all(part.can_requeue for part in parts):
                return None
            if script.has_failed or (script.state == "COMPLETED" and not sent.stays):
                call.run("scontrol", "requeue", job.whole, harmless="Invalid job id|Job is pending")
                return "requeued"
            if script.state != "COMPLETING" or sent.stays:
                return None
            # Until it has left every node, one that exited with 0 looks like one that its owner cancelled.
            if call.seconds_left < self._settings.request_seconds * 0.75:
                raise Unavailable(f"job {job.whole} is still completing, and may then need to be requeued")
            time.sleep(0.2)
        return None

    def evict(self, workload: Workload, *, may_cancel: bool, force: bool) -> WorkMove | None:
        call = Call(self._settings)
        if (job := _run_of(call, workload)) is None or not job.is_staying:
            return None
        parts = _parts(call, job)
        if not may_cancel and (why := _why_it_must_stay(job, parts)):
            raise Refused(why)
        can_requeue = all(part.can_requeue for part in parts)
        # Without `incomplete`, a job that has just finished or been cancelled would run again.
        command = ("scontrol", "requeue", "incomplete") if can_requeue else ("scancel",)
        try:
            # This goes first, since after the requeue a suspension looks just like an administrator's hold.
            if can_requeue and all(part.is_held_only_by_suspension for part in parts):
                call.run("scontrol", "release", job.whole)
            call.run(*command, job.whole)
        except Unavailable:
            if (now := _run_of(call, workload)) and now.is_staying:  # else another host's drain came first
                raise
            return None
        return "requeued" if can_requeue else "cancelled"

    def tell(self, workload: Workload, headline: str, text: str) -> None:
        self._comment(workload.job, workload.name, headline, text)

    def tell_job(self, job: str, headline: str, text: str) -> None:
        self._comment(job, None, headline, text)

    def _comment(self, array: str, only: str | None, headline: str, text: str) -> None:
        """Reads and rewrites, because in 22.05 `AdminComment+=` erases what was there."""
        call, note = Call(self._settings), one_line(f"{REASON_PREFIX} {headline}: {text}")
        lock = self._comment_locks[hash(array) % len(self._comment_locks)]
        if not lock.acquire(timeout=self._settings.request_seconds):
            raise Unavailable(f"earlier comments on job {shown(array)} are still being written")
        try:
            jobs = [job for job in _jobs_by_id(call, only or array, "--array") if only in (None, job.id)]
            for old, targets in slurm_jobs.comment_targets(jobs, may_widen=only is None).items():
                if f"; {note}; " in f"; {old}; " or len(old) + len(note) >= _MAX_COMMENT_CHARS:
                    continue
                comment = f"admincomment={old}; {note}" if old else f"admincomment={note}"
                for some in batches(targets, 1000):
                    ids = f"jobid={','.join(some)}"
                    call.run("scontrol", "update", ids, comment, harmless="Invalid job id|already finish")
        finally:
            lock.release()


def _is_our_test(job: Job) -> bool:
    """Anyone can give a job such a name."""
    if not job.name.startswith(LOAD_PREFIX):
        return False
    with suppress(KeyError):
        return job.user == pwd.getpwuid(os.getuid()).pw_name
    return False


def _why_it_must_stay(job: Job, parts: list[Job]) -> str | None:
    risk = slurm_jobs.why_it_might_not_run_again(parts)
    return f"job {job.whole} of user {job.user} {risk}" if risk else None


def _risk_of_a_signal(call: Call, parts: list[Job], wish: slurm_jobs.Wish, *, may_cancel: bool) -> str:
    """What could not be undone if the job ended of it, in words for its owner."""
    if not may_cancel and (risk := slurm_jobs.why_it_might_not_run_again(parts)):
        return f"it {risk}"
    if wish.stays or not all(part.can_requeue for part in parts):
        return ""
    # Slurm settles a dependency for good at the job's first end, whatever a later run does.
    for job, dependency, user, name in call.queue(("JobID", "Dependency", "UserName", "Name"), "--states=pending"):
        if slurm_jobs.is_awaited(parts, dependency, user, name):
            return f"job {job} waits for its end; ask with fleethealth:checkpoint:stays if it runs on after the signal"
    return ""


def _jobs(call: Call, *filters: str) -> list[Job]:
    jobs = [Job(*row) for row in call.queue(slurm_jobs.JOB_FIELDS, *filters)]
    for job in jobs:
        if not (job.array.isdecimal() and re.fullmatch(r"[A-Z_]+", job.state)):
            raise Unavailable(f"cannot understand what squeue printed of job {shown(job.id)}")
    return jobs


def _jobs_by_id(call: Call, job: str, *options: str) -> list[Job]:
    """For the id of an array or of a heterogeneous job, all of its parts."""
    return _jobs(call, f"--jobs={job}", "--states=all", *options) if _JOB_ID.fullmatch(job) else []


def _parts(call: Call, job: Job) -> list[Job]:
    return _jobs_by_id(call, job.leader) or [job]


def _run_of(call: Call, workload: Workload) -> Job | None:
    """None once the job is forgotten, or has been given another start."""
    jobs = _jobs_by_id(call, workload.name)
    return next((job for job in jobs if job.id == workload.name and workload.uid in ("", job.start)), None)
