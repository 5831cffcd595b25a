"""File objects into and out of a store."""

import hashlib
import io
import json
import os
import random
import threading
from contextlib import suppress

import pytest

from fleethealth import BadInput, CheckpointDamaged, CheckpointPruned, Fenced, Unavailable
from fleethealth.infra.checkpoint_store import checkpoint, records, streams

BODY = random.Random(1).randbytes(2500)


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (checkpoint, records, streams):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1000)


def data_keys(place):
    return [key for key in place.listing() if "/data/" in key]


def test_a_pipe_is_saved_to_its_end_in_several_parts(store):
    body, (out, into) = BODY * 14_000, os.pipe()

    def feed():
        with open(into, "wb") as file:
            file.write(body)

    threading.Thread(target=feed).start()
    with open(out, "rb") as pipe:
        assert store.acquire("job", 1).save(1, pipe).size_bytes == len(body)
    with store.latest("job").open() as file:
        assert hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(body).digest()


@pytest.mark.parametrize("size_bytes", [0, 1000, 2000, 2500])
def test_an_opened_checkpoint_behaves_as_a_file(store, small_blocks, size_bytes):
    body, chance = BODY[:size_bytes], random.Random(size_bytes)
    with store.acquire("job", 1).open(1) as file:
        file.writelines(body[start : start + 700] for start in range(0, size_bytes, 700))
        assert store.latest("job") is None
    assert store.latest("job").read() == body
    with store.latest("job").open() as file, io.BytesIO(body) as plain:
        for _ in range(30):
            start, size = chance.randrange(size_bytes + 5), chance.randrange(-1, 1500)
            assert len({(each.seek(start), each.read(size), each.tell()) for each in (file, plain)}) == 1


def test_a_block_that_fails_or_is_fenced_saves_nothing(store, place):
    writer = store.acquire("job", 1)

    def write_and(action):
        with writer.open(1) as file:
            file.write(BODY)
            action(file)

    def swallow_a_failed_write(file):
        def fail(_):
            raise Unavailable("the disk has failed")

        file._append = fail
        with suppress(Unavailable):
            file.write(BODY)

    with pytest.raises(FileNotFoundError):  # the caller's own error stays its own
        write_and(lambda _: os.stat("/no/such/file"))
    with pytest.raises(Unavailable, match="the disk has failed"):
        write_and(swallow_a_failed_write)
    with pytest.raises(Fenced):
        write_and(lambda _: store.acquire("job", 2))
    assert (store.latest("job"), data_keys(place)) == (None, [])


@pytest.mark.parametrize("place", ["directory"], indirect=True)
def test_file_objects_that_cannot_be_meant_are_refused(store, place):
    (closed := io.BytesIO(BODY)).close()
    (not_rewound := io.BytesIO()).write(BODY)
    for file, words in ((io.StringIO("text"), "binary"), (closed, "closed"), (not_rewound, "seek")):
        with pytest.raises(BadInput, match=words):
            store.acquire("job", 1).save(1, file)
    assert data_keys(place) == []


@pytest.mark.parametrize("has_block_checksums", [True, False])
def test_no_damaged_byte_is_handed_out(store, place, request, has_block_checksums):
    if has_block_checksums:
        request.getfixturevalue("small_blocks")
    writer = store.acquire("job", 1)
    saved = writer.save(1, BODY)
    request.getfixturevalue("small_blocks")
    data, manifest = data_keys(place)
    assert ("block_sha256" in json.loads(place.get(manifest))["files"][0]) == has_block_checksums
    file = saved.open()
    place.put(data, BODY[:-1] + b"!")
    assert file.read(2000) == BODY[:2000]
    with pytest.raises(CheckpointDamaged):
        file.read(1)
    with pytest.raises(CheckpointDamaged):
        saved.open().read()
    writer.save(2, b"")
    store.prune("job", keep=1)
    with pytest.raises(CheckpointPruned):
        file.read(1)
