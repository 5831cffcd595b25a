"""Training jobs for test_torch.py. Each function runs on every rank, in PyTorch's Python."""

import os
import pickle
import signal
import threading
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from fleethealth import BadInput, CheckpointDamaged, CheckpointStore, Fenced, Unavailable
from fleethealth.infra.checkpoint_store.streams import Upload

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = CheckpointStore.open(os.environ["CHECKPOINTS"])
dist.init_process_group("gloo", init_method=f"file://{os.environ['MEETING']}", rank=RANK, world_size=RANKS)
mesh = init_device_mesh("cpu", (RANKS,))


@contextmanager
def raises(kind, words=""):
    try:
        yield
    except kind as error:
        caught = error
    else:
        raise AssertionError(f"no {kind.__name__}")
    assert words in str(caught), caught


def whole(step, columns=6):
    return torch.arange(6.0 * columns).reshape(6, columns) + step


def state_at(step, dim=0, columns=6):
    shard = whole(step, columns).chunk(RANKS, dim)[RANK].clone()
    return {"weight": DTensor.from_local(shard, mesh, [Shard(dim)]), "progress": {"step": step, "name": "é"}}


def assert_latest_is(step, dim=0, columns=6):
    state, wanted = state_at(-1, dim, columns), state_at(step, dim, columns)
    store.latest("job").load_sharded(state)
    assert torch.equal(state["weight"].to_local(), wanted["weight"].to_local())
    assert state["progress"] == wanted["progress"]


def in_next_write(action, after=0):
    """Runs `action` once, when this rank has written that many bytes of a file."""
    write = Upload.write

    def interrupted(self, data):
        if self.tell() >= after:
            Upload.write = write
            action(self)
        return write(self, data)

    Upload.write = interrupted


def fail_from_now_on(upload):
    def append(_):
        raise Unavailable("the disk has failed")

    upload._append = append


LARGE = 750_000  # columns, which make each of two shards longer than a checksum's block


def save_large():
    store.acquire("job", 1).save_sharded(1, state_at(1, columns=LARGE))


def load_large_by_columns():
    assert_latest_is(1, dim=1, columns=LARGE)


def exchange_with_pytorchs_own_folders():
    state = {"weight": torch.zeros(6, LARGE)}
    dcp.load(state, checkpoint_id=store.latest("job").download("downloaded"))
    assert torch.equal(state["weight"], whole(1, LARGE))
    dcp.save(state_at(2), checkpoint_id=Path("saved"))
    store.acquire("job", 1).save(2, "saved")
    assert_latest_is(2)


def load_damaged():
    with raises(CheckpointDamaged, "checksum"):
        assert_latest_is(1, columns=LARGE)


def save_in_the_background():
    writer, state, may_write = store.acquire("job", 1), state_at(1), threading.Event()
    if RANK == 1:
        in_next_write(lambda _: may_write.wait())
    saving = writer.async_save_sharded(1, state)
    state["weight"].to_local().zero_()  # training goes on
    assert RANK == 0 or (store.latest("job") is None and not saving.done())
    may_write.set()
    saving.result()
    assert_latest_is(1)


def be_a_zombie():
    writer = store.acquire("job", 1)
    writer.save_sharded(1, state_at(1))
    if RANK == 1:
        in_next_write(lambda _: store.acquire("job", 2))
    with raises(Fenced, "epoch 2 has replaced it"):  # at the commit
        writer.save_sharded(2, state_at(2))
    with raises(Fenced):  # before any write
        writer.save_sharded(3, state_at(3))
    with raises(Fenced):
        writer.async_save_sharded(4, state_at(4)).result()
    with raises(dcp.CheckpointException, "is fenced"):
        dcp.save(state_at(5), storage_writer=writer.storage_writer(5))
    with raises(Fenced):
        writer.save_state_dict(6, {})
    with raises(BadInput, "rank 1 saves step 7 of 'job' in epoch 1"):  # nor can it ride on a newer coordinator
        (writer if RANK else store.acquire("job", 2)).save_sharded(7, state_at(7))
    assert_latest_is(1)


def die_while_saving():
    writer = store.acquire("job", 1)
    writer.save_sharded(1, state_at(1))
    if int(os.environ["VICTIM"]) == RANK:
        in_next_write(lambda _: os.kill(os.getpid(), signal.SIGKILL), after=100)
    with raises(RuntimeError):  # gloo's
        writer.save_sharded(2, state_at(2))


def load_step_1():
    assert_latest_is(1)


def make_mistakes():
    writer = store.acquire("job", 1)
    writer.save_sharded(1, state_at(1))
    if RANK == 1:
        in_next_write(fail_from_now_on, after=100)
    with raises(Unavailable, "the disk has failed"):
        writer.save_sharded(2, state_at(2))
    with raises(BadInput, "all must share one"):
        (CheckpointStore.open("local-disk") if RANK else store).acquire("job", 1).save_sharded(2, state_at(2))
    with raises(BadInput, "use_collectives"):
        dcp.save(state_at(2), storage_writer=writer.storage_writer(2), use_collectives=False)
    writer.save_sharded(3, state_at(3), planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
    with raises(BadInput, "enable_plan_caching"):
        writer.save_sharded(4, state_at(4), planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
    with raises(Unavailable, "rank 1 loads epoch-1-step-1"):
        store.history("job")[RANK].load_sharded(state_at(0))
    assert_latest_is(3)


def load_only_weights():
    writer, state = store.acquire("job", 1), {"ratio": Fraction(1, 3)}
    writer.save_state_dict(1, state)
    with raises(pickle.UnpicklingError):
        store.latest("job").load_state_dict()
    assert store.latest("job").load_state_dict(weights_only=False) == state

    writer.save_sharded(2, state)
    with raises(BadInput, "'ratio' is not plain data"):
        store.latest("job").load_sharded(loaded := {"ratio": None})
    store.latest("job").load_sharded(loaded, weights_only=False)
    assert loaded == state

    (store.latest("job").download("other") / ".metadata").write_bytes(pickle.dumps(state))
    with raises(BadInput, "fractions.Fraction"):
        writer.save(3, "other").load_sharded(loaded)


def save_a_state_dict():
    writer = store.acquire("job", 1)
    writer.save_state_dict(1, {"weight": whole(1, LARGE)})
    in_next_write(fail_from_now_on, after=100)
    with raises(Unavailable, "the disk has failed"):
        writer.save_state_dict(2, {"weight": whole(2)})
    assert torch.equal(store.latest("job").load_state_dict(map_location="cpu")["weight"], whole(1, LARGE))


def load_a_damaged_state_dict():
    with raises(CheckpointDamaged, "checksum"):
        store.latest("job").load_state_dict()
