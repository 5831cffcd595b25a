"""What holds for a directory and for S3 alike."""

import filecmp
import hashlib
import json
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleethealth import BadInput, CheckpointDamaged, CheckpointPruned, CheckpointStore, Fenced
from fleethealth.infra.checkpoint_store import saving
from fleethealth.infra.checkpoint_store import writer as writer_module


def tree(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def save_folders(place):
    return {key.split("/")[2] for key in place.listing() if "/data/" in key}


def key_ending(place, ending, part="/data/"):
    (key,) = [key for key in place.listing() if part in key and key.endswith(ending)]
    return key


def edit_head(place, edit):
    key = key_ending(place, ".json", "/head")
    head = json.loads(place.get(key))
    edit(head)
    place.put(key, json.dumps(head).encode())


def after_next(monkeypatch, owner, method, action):
    """Runs `action` once, in the gap after the next such call."""
    real = getattr(owner, method)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, method, real)
        result = real(*arguments)
        action()
        return result

    monkeypatch.setattr(owner, method, interrupted)


def between_files(monkeypatch, action):
    after_next(monkeypatch, writer_module.Writer, "_upload_file", action)


@pytest.fixture
def shards(tmp_path):
    root = tmp_path / "shards"
    (root / "rank 0/empty").mkdir(parents=True)
    (root / "rank 0/ü%2F#?.pt").write_bytes(b"weights")
    (root / "manifest.json").write_bytes(b"the job's own")
    (root / "done").touch()
    return root


def test_a_later_epoch_shuts_the_earlier_one_out(store):
    assert (store.latest("job"), store.fence("job")) == (None, 0)
    old = store.acquire("job", epoch=1, writer="spark-1")
    old.save(step=1000, data=b"one")
    new = store.acquire("job", epoch=2)
    with pytest.raises(Fenced, match=r"epoch 1 .* epoch 2") as caught:
        old.save(step=3000, data=b"stale")
    assert pickle.loads(pickle.dumps(caught.value)).fence == 2
    with pytest.raises(Fenced):
        store.acquire("job", epoch=1)
    latest = store.latest("job")
    assert (latest.step, latest.epoch, latest.writer, latest.read()) == (1000, 1, "spark-1", b"one")
    new.save(step=2000, data=b"two")
    assert (store.latest("job").read(), store.fence("job")) == (b"two", 2)


def test_within_an_epoch_the_last_save_wins_whatever_its_step(store):
    first, second = store.acquire("job", epoch=3), store.acquire("job", epoch=3)
    second.save(step=20, data=bytearray(b"a"))
    second.save(step=20, data=b"")
    first.save(step=10, data=memoryview(b"c-c")[::2])
    assert [(saved.step, saved.read()) for saved in store.history("job")] == [(10, b"cc"), (20, b""), (20, b"a")]


def test_advance_never_gives_a_number_twice(store):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(lambda _: store.advance("job", 0), range(12))) == list(range(1, 13))
    assert [store.advance("job", at_least) for at_least in (50, 50, 7)] == [50, 51, 52]
    with pytest.raises(Fenced):
        store.acquire("job", epoch=51)
    assert store.acquire("job", epoch=52).save(step=1, data=b"x").epoch == 52


@pytest.mark.parametrize("existing", [False, True])
def test_a_swap_built_on_an_old_head_loses_however_late(store, existing):
    if existing:
        store.advance("job", 1)
    old = store._backend.read_head("job/head")
    for _ in range(3):
        fence = store.advance("job", 1)
        assert not store._backend.swap_head("job/head", b"stale", old and old.version)
    assert store.fence("job") == fence


def test_files_and_directories_come_back_as_they_were(store, shards, tmp_path):
    writer = store.acquire("job", epoch=1)
    (shards / "link").symlink_to(shards / "manifest.json")
    saved = writer.save(step=1, data=shards)
    assert tree(saved.download(tmp_path / "new/place")) == tree(shards)
    assert saved.read("rank 0/ü%2F#?.pt") == b"weights"
    for refused in (saved.read, lambda: saved.read("absent"), lambda: saved.download(shards)):
        with pytest.raises(BadInput):
            refused()
    saved = writer.save(step=2, data=str(shards / "manifest.json"))
    assert saved.download(shards / "done").read_bytes() == saved.read() == b"the job's own"
    assert saved.download(tmp_path / "new") == tmp_path / "new/manifest.json"


@pytest.mark.parametrize("damage", ["altered", "missing", "manifest"])
def test_damage_is_reported_and_leaves_no_half_download(store, place, shards, tmp_path, damage):
    store.acquire("job", epoch=1).save(step=1, data=shards)
    key = key_ending(place, "/manifest.json" if damage == "manifest" else "/2")
    place.delete(key) if damage == "missing" else place.put(key, place.get(key).replace(b"e", b"E"))
    with pytest.raises(CheckpointDamaged, match="missing" if damage == "missing" else "checksum"):
        store.latest("job").download(tmp_path / "out/model")
    assert tree(tmp_path / "out") == {}
    with pytest.raises(CheckpointDamaged):
        store.latest("job").read("rank 0/ü%2F#?.pt")


@pytest.mark.parametrize("path", ["../../escaped", "{tmp}/escaped", "a/../../../escaped"])
def test_a_manifest_cannot_reach_outside_the_target(store, place, shards, tmp_path, path):
    store.acquire("job", epoch=1).save(step=1, data=shards)
    key = key_ending(place, "/manifest.json")
    body = place.get(key).replace(b'"done"', json.dumps(path.format(tmp=tmp_path)).encode())
    place.put(key, body)
    edit_head(place, lambda head: head["checkpoints"][0].update(manifest_sha256=hashlib.sha256(body).hexdigest()))
    with pytest.raises(CheckpointDamaged, match="does not stay inside"):
        store.latest("job").download(tmp_path / "out")
    assert not list(tmp_path.rglob("escaped"))


def test_odd_job_names_stay_inside_and_apart(store, place):
    jobs = ["ns/job", "ns%2Fjob", "ns-job", "NS-job", "ns", "..", ".", "../x", "ns\n", "é\0", "j" * 1000]
    for job in jobs:
        store.acquire(job, epoch=1).save(step=1, data=job.encode())
    assert [store.latest(job).read().decode() for job in jobs] == jobs
    assert len({key.split("/")[0].lower() for key in place.listing()}) == len(jobs)


def test_a_newer_format_or_a_broken_head_is_refused_and_left_alone(store, place):
    store.acquire("job", epoch=1).save(step=1, data=b"x")
    for edit, error, words in [({"format": 2}, BadInput, "upgrade"), ({"format": 1}, CheckpointDamaged, "fence")]:
        edit_head(place, lambda head, edit=edit: head.update(edit, fence="other"))
        for call in (lambda: store.latest("job"), lambda: store.advance("job", 9), lambda: store.prune("job", 1)):
            with pytest.raises(error, match=words):
                call()
    assert len(save_folders(place)) == 1


def test_prune_keeps_the_newest_and_tells_a_late_reader(store, place, monkeypatch):
    monkeypatch.setattr(saving, "MAX_LISTED_CHECKPOINTS", 3)
    assert store.prune("job", keep=1) == 0
    writer = store.acquire("job", epoch=1)
    first, *_ = [writer.save(step=step, data=b"%d" % step) for step in range(5)]
    assert (len(store.history("job")), first.read()) == (3, b"0")
    assert store.prune("job", keep=2) == 3
    assert [saved.read() for saved in store.history("job")] == [b"4", b"3"]
    assert len(save_folders(place)) == 2
    with pytest.raises(CheckpointPruned, match="latest again"):
        first.read()


def test_prune_spares_a_save_in_flight(store, shards, tmp_path, monkeypatch):
    def another_saves_and_prunes():
        store.acquire("job", epoch=1).save(step=9, data=b"x")
        assert store.prune("job", keep=1) == 0

    writer = store.acquire("job", epoch=1)
    between_files(monkeypatch, another_saves_and_prunes)
    writer.save(step=1, data=shards)
    assert [saved.step for saved in store.history("job")] == [1, 9]
    assert tree(store.latest("job").download(tmp_path / "out")) == tree(shards)


def test_prune_spares_a_save_that_begins_while_it_runs(store, monkeypatch):
    writer = store.acquire("job", epoch=1)
    writer.save(step=1, data=b"one")
    after_next(monkeypatch, store._backend, "folders", lambda: writer.save(step=2, data=b"two"))
    assert store.prune("job", keep=1) == 1
    assert store.latest("job").read() == b"two"


def test_a_writer_fenced_in_mid_save_commits_nothing_and_leaves_nothing(store, place, shards, monkeypatch):
    writer, swept = store.acquire("job", epoch=1), []
    between_files(monkeypatch, lambda: swept.append((store.advance("job", 2), store.prune("job", keep=1))))
    with pytest.raises(Fenced):
        writer.save(step=1, data=shards)
    assert (swept, store.latest("job"), save_folders(place)) == ([(2, 1)], None, set())


@pytest.mark.parametrize("size_bytes", [10, 9 << 20])
def test_a_file_that_changes_fails_the_save(store, place, shards, monkeypatch, size_bytes):
    (shards / "manifest.json").write_bytes(bytes(size_bytes))
    between_files(monkeypatch, lambda: os.truncate(shards / "manifest.json", size_bytes - 1))
    with pytest.raises(BadInput, match="changed while"):
        store.acquire("job", epoch=1).save(step=1, data=shards)
    assert (store.latest("job"), save_folders(place)) == (None, set())


def test_a_large_file_is_streamed_and_no_kafka_client_is_loaded(place, tmp_path):
    program = """
import json, re, sys
from fleethealth import CheckpointStore, Fenced

def peak_megabytes():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

store = CheckpointStore.open(sys.argv[1], **json.loads(sys.argv[2]))
writer = store.acquire("job", epoch=1)
before = peak_megabytes()
writer.save(step=1, data="large")
store.latest("job").download("copy")
store.prune("job", keep=1)
print(json.dumps([peak_megabytes() - before, list(sys.modules)]))
"""
    with (tmp_path / "large").open("wb") as file:
        for megabyte in range(300):
            file.seek(megabyte << 20)
            file.write(random.randbytes(100))
    argv = [sys.executable, "-c", program, place.location, json.dumps(place.options)]
    grown_megabytes, modules = json.loads(subprocess.check_output(argv, cwd=tmp_path))
    assert grown_megabytes < 200
    assert filecmp.cmp(tmp_path / "large", tmp_path / "copy", shallow=False)
    assert not [name for name in modules if "kafka" in name or "faust" in name]
    assert ("obstore" in modules) == place.location.startswith("s3://")
    (tmp_path / "copy").unlink()
    place.delete(key_ending(place, "/0"))


def test_bad_arguments_are_named(tmp_path):
    store = CheckpointStore.open((tmp_path / "the store").as_uri())
    writer = store.acquire("job", epoch=1)
    assert CheckpointStore.open(tmp_path / "the store").fence("job") == 1
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for words, call in [
        ("gs://", lambda: CheckpointStore.open("gs://bucket")),
        ("expected a directory", lambda: CheckpointStore.open("")),
        ("not a directory", lambda: CheckpointStore.open(tmp_path / "pipe")),
        ("no options", lambda: CheckpointStore.open(tmp_path, region="x")),
        ("no credentials", lambda: CheckpointStore.open("s3://key:secret@bucket/x")),
        ("regoin", lambda: CheckpointStore.open("s3://bucket", regoin="x")),
        ("endpoint", lambda: CheckpointStore.open("s3://bucket", endpoint="127.0.0.1:1")),
        ("job:", lambda: store.latest("")),
        ("epoch:", lambda: store.acquire("job", epoch="2")),
        ("epoch:", lambda: store.acquire("job", epoch=-1)),
        ("keep:", lambda: store.prune("job", keep=0)),
        ("step:", lambda: writer.save(step=1.5, data=b"")),
        ("not dict", lambda: writer.save(step=1, data={})),
        ("empty", lambda: writer.save(step=1, data="")),
        ("cannot read", lambda: writer.save(step=1, data=tmp_path / "absent")),
        ("holds no file", lambda: writer.save(step=1, data=tmp_path / "empty")),
        ("not a regular file", lambda: writer.save(step=1, data=tmp_path / "pipe")),
    ]:
        with pytest.raises(BadInput, match=words):
            call()
