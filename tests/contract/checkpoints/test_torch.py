"""Real PyTorch on CPUs, with gloo between the ranks. The jobs are in torch_jobs.py and docs/checkpoints.md."""

import json
import os
import re
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

import fleethealth
from support.programs import need_torch
from support.torch_libraries import LIBRARIES

HERE = Path(__file__).parent
EXAMPLES = re.findall(r"```python\n(.*?)```", (HERE.parents[2] / "docs/checkpoints.md").read_text(), re.DOTALL)
in_a_directory = pytest.mark.parametrize("place", ["directory"], indirect=True)


@pytest.fixture(scope="session")
def forker(tmp_path_factory):
    python, path = need_torch(), tmp_path_factory.mktemp("torch-path")
    if not LIBRARIES.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `python -m tests.support.torch_libraries` first")
    (path / "fleethealth").symlink_to(Path(fleethealth.__file__).parent)
    environ = {"PYTHONPATH": f"{path}:{LIBRARIES}", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    argv = [python, "-u", HERE / "forked_ranks.py"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environ, text=True) as process:
        yield process


@pytest.fixture
def run(forker, place, tmp_path):
    """Runs a function of torch_jobs.py, or a program, and returns what each rank printed."""

    def run(code, ranks=2, *, statuses=None, **environ):
        environ |= {f"AWS_{name.upper()}": value for name, value in place.options.items()}
        environ |= {"CHECKPOINTS": place.location, "MEETING": str(tmp_path / uuid.uuid4().hex)}
        code = f"import torch_jobs; torch_jobs.{code}()" if code.isidentifier() else code
        job = {"code": code, "ranks": ranks, "folder": str(tmp_path), "environ": environ}
        print(json.dumps(job), file=forker.stdin, flush=True)
        found = json.loads(forker.stdout.readline())
        printed = [(tmp_path / f"rank-{rank}.log").read_text() for rank in range(ranks)]
        assert found == (statuses or [0] * ranks), "\n".join(printed)
        return printed

    return run


def saves_in(place):
    return {key.split("/")[2].rpartition("-")[0] for key in place.listing() if "/data/" in key}


def damage(place, ending, at):
    (key,) = [key for key in place.listing() if re.search(f"step-1-.*{ending}$", key)]
    body = bytearray(place.get(key))
    body[at] ^= 1
    place.put(key, bytes(body))


def test_shards_load_on_any_number_of_ranks_and_damage_reaches_them_all(run, place):
    run("save_large")
    run("load_large_by_columns", 3)
    damage(place, "/1", -5000)  # which only rank 1 reads
    run("load_damaged")
    damage(place, "/1", -5000)
    damage(place, "/2", 50)  # the metadata
    run("load_damaged")


@in_a_directory
def test_pytorchs_own_folders_go_in_and_come_out(run):
    run("save_large")
    run("exchange_with_pytorchs_own_folders", 1)


def test_a_background_save_is_of_the_state_at_its_start_and_unseen_until_whole(run):
    run("save_in_the_background")


def test_every_rank_of_a_zombie_is_fenced(run, place):
    run("be_a_zombie")
    assert saves_in(place) == {"epoch-1-step-1"}


@pytest.mark.parametrize(("place", "victim"), [("directory", 0), ("s3", 1)], indirect=["place"])
def test_a_rank_that_dies_leaves_the_last_checkpoint(run, place, store, victim):
    run("die_while_saving", statuses=[-signal.SIGKILL * (rank == victim) for rank in (0, 1)], VICTIM=str(victim))
    assert saves_in(place) == {"epoch-1-step-1", "epoch-1-step-2"}
    store.acquire("job", 2)
    assert store.prune("job", keep=1) == 1
    run("load_step_1", 1)


@in_a_directory
def test_mistakes_and_failures_reach_every_rank_and_leave_nothing(run, place):
    run("make_mistakes")
    assert saves_in(place) == {"epoch-1-step-1", "epoch-1-step-3"}


@in_a_directory
def test_only_plain_data_is_unpickled_unless_asked(run):
    run("load_only_weights", 1)


def test_a_state_dict_is_streamed_and_checked(run, place):
    run("save_a_state_dict", 1)
    damage(place, "/0", 9 << 20)
    run("load_a_damaged_state_dict", 1)


@in_a_directory
def test_the_manuals_examples(run, store):
    single, sharded, background, files, frameworks, s3 = EXAMPLES

    def steps(job):
        return [(checkpoint.epoch, checkpoint.step) for checkpoint in store.history(job)]

    run(single, 1, EPOCH="1")
    assert steps("finetune-7b") == [(1, 30), (1, 20)]
    run(single.replace("31", "41") + files + s3, 1, EPOCH="2")
    assert steps("finetune-7b") == [(2, 60), (2, 50), (2, 40), (1, 30)]
    assert "is fenced" in run(single, 1, statuses=[3], EPOCH="1")[0]

    # torchrun would give the ranks a port to meet at.
    sharded = sharded.replace("init_process_group(", "init_process_group(**meeting, backend=")
    meeting = "from os import environ as e\nmeeting = dict(init_method='file://' + e['MEETING'], "
    sharded = meeting + "rank=int(e['RANK']), world_size=int(e['WORLD_SIZE']))\n" + sharded
    run(sharded, EPOCH="1")
    assert steps("pretrain-70b") == [(1, 30), (1, 20)]
    run(sharded.replace("31", "41") + background + frameworks, 1, EPOCH="2")
    assert steps("pretrain-70b") == [(2, 70), (2, 60), (2, 50), (2, 40), (1, 30)]
