"""What jobs leave behind: output, dumps, RAS answers, step times and lists of hosts."""

import json
import pickle
import pickletools
from pathlib import Path

from fleethealth.inputs.dump_files import dump_in
from fleethealth.inputs.job_files import read_evidence
from fleethealth.inputs.job_hosts import given_hosts
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.ras import ras_answers
from fleethealth.streams.diagnosis.combined import Evidence, diagnose
from fleethealth.streams.diagnosis.output.hosts import about_host
from fleethealth.streams.diagnosis.output.reading import JobOutput
from fleethealth.streams.diagnosis.picture import html_page
from fleethealth.streams.diagnosis.runs import Saved, dated, latest_run
from tests.fuzz.targets import saved, target, text_of
from tests.support.ras_answers import as_json, as_text, odd_one

RECORDINGS = Path(__file__).parents[1] / "recordings"
PICKLES = [(RECORDINGS / "gloo" / "hang" / f"trace_{rank}").read_bytes() for rank in range(4)]
OTHER_DUMPS = [Saved(rank, "", 0, dated(rank, dump_in(PICKLES[rank]))) for rank in (1, 2, 3)]


def assert_can_be_told(evidence):
    answer = diagnose(evidence)
    found = answer.diagnosis
    assert list(found.ranks) == sorted(set(found.ranks) - set(found.victims))
    assert found.cause not in ("none", "unknown") or not (found.ranks or found.hosts)
    assert found.evidence
    assert "<script" not in html_page(answer)


@target(
    *((RECORDINGS / "gloo" / f"{name}.log").read_bytes()[-2500:] for name in ("kill", "barrier")),
    *(path.read_bytes() for path in sorted(RECORDINGS.glob("cases/job-log-*/job.log"))),
    "[pod/a-1/b] 2026-03-09T12:10:00.1Z 3: [default1]:[rank9]: ValueError: <script>\n",
    "srun: error: h1: tasks 0-3,7: Killed\nsrun: error: Node failure on h2\n",
    quick_runs=100,
)
def job_output(data, _):
    (output := JobOutput()).read([data])
    assert_can_be_told(Evidence(output))
    assert about_host(output, "gpu-h2").kind is None or b"gpu-h2" in data.lower()


@target(PICKLES[0], json.dumps(pickle.loads(PICKLES[0])), quick_runs=100)
def flight_records(data, _):
    try:  # the product leaves these to a worker's limits
        if data[:1] == b"\x80" and any(op.name == "LONG_BINPUT" for op, _, _ in pickletools.genops(data)):
            raise BadInput("may ask for much memory")
    except ValueError as error:
        raise BadInput(str(error)) from None
    assert_can_be_told(Evidence(JobOutput(), latest_run([Saved(0, "", 0, dated(0, dump_in(data))), *OTHER_DUMPS])))


@target(
    "".join(as_json([range(3)], {(0, 1): 99}, second=second) for second in (0, 60)),
    as_json([range(3)], dead=[1]),
    as_text([(1, 16)], odd_one("0-0", 16, 6, 6, 99)) * 2,
    quick_runs=100,
)
def ras(data, _):
    assert_can_be_told(Evidence(JobOutput(), ras=ras_answers(text_of(data))))


@target(
    "rank,stage,step,seconds,host\n"
    + "".join(f"{n % 3},0,{n // 3},{1 + (n % 3 == 1)}.5,<script>\n" for n in range(27)),
    quick_runs=50,
)
def step_times(data, folder):
    if data[:1] != b"\x80":  # which would start a worker
        assert_can_be_told(read_evidence([saved(data, folder / "steps")], lambda _: None))


@target("gpu-[1-4] slots=8\n# spare\ngpu-9:4\n", "a1\na1\na2\na2\n", quick_runs=50)
def job_hosts(data, folder):
    hosts = given_hosts(str(saved(data, folder / "hosts")))
    assert len(hosts.by_rank(0)) == hosts.size
