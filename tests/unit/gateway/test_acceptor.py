"""New connections on a loopback socket."""

import asyncio
import errno
import socket
import sys
import time
from contextlib import ExitStack

import pytest
import uvloop

from fleethealth.producers.gateway import acceptor as accepting
from fleethealth.producers.gateway.acceptor import Acceptor


def turns_to_take(count, listener):
    made = []

    async def run():
        acceptor = Acceptor(listener, lambda: made.append(1) or asyncio.Protocol())
        turns = 0
        while len(made) < count:
            await asyncio.sleep(0)
            turns += 1
        acceptor.close()
        return turns

    with ExitStack() as clients:
        for _ in range(count):
            clients.enter_context(socket.create_connection(listener.getsockname()))
        return uvloop.run(run())


def test_a_queue_of_connections_is_taken_in_a_few_turns_of_the_loop():
    assert turns_to_take(100, socket.create_server(("127.0.0.1", 0), backlog=128)) < 10


def test_connections_wait_while_no_file_is_free(caplog):
    class Full(socket.socket):
        failures = 1

        def accept(self):
            self.failures -= 1
            if self.failures >= 0:
                raise OSError(errno.EMFILE, "Too many open files")
            return super().accept()

    turns_to_take(2, Full(fileno=socket.create_server(("127.0.0.1", 0)).detach()))
    assert caplog.messages == ["new connections have to wait: Too many open files"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long a connection has waited")
@pytest.mark.parametrize(("has_tls", "expected"), [(True, {b"fresh"}), (False, {b"old", b"gone", b"fresh"})])
def test_no_handshake_is_begun_with_a_client_that_has_gone_or_waited_too_long(monkeypatch, has_tls, expected):
    monkeypatch.setattr(accepting, "_MOST_WAIT_MS", 500)
    listener, heard = socket.create_server(("127.0.0.1", 0)), set()

    class Hearing(asyncio.Protocol):
        data_received = heard.add

    def client(name):
        connection = socket.create_connection(listener.getsockname())
        connection.sendall(name)
        return connection

    async def run():
        with client(b"old"):
            time.sleep(0.55)  # its age is what is tested
            client(b"gone").close()
            with client(b"fresh"):
                acceptor = Acceptor(listener, Hearing, has_tls=has_tls)
                while not expected <= heard:
                    await asyncio.sleep(0)
                acceptor.close()

    uvloop.run(run())
    assert heard == expected
