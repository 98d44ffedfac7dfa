"""Whatever connects to a feed's socket, the feed goes on and keeps no descriptor of it."""

import array
import contextlib
import json
import multiprocessing
import os
import socket
import tempfile
import threading
from unittest import mock

import psutil
import pytest

from gpureplay import Feed, ReplayBuffer
from gpureplay._feed import collector, sockets, waiting
from gpureplay._feed.listener import Listener
from tests.concurrency import PATIENCE, wait_until

from .helpers import needs_linux, running, succeeds, writer_of

pytestmark = needs_linux


@pytest.fixture
def feed():
    """Env 0 has a writer at work, which must still work after the test."""
    with Feed(ReplayBuffer(8, num_envs=2, device="cpu"), 1, slack=100) as feed, writer_of(feed, "queued", 0) as writer:
        writer.add({"obs": 1})
        writer.flush()
        feed.address = writer._address
        yield feed
        writer.add({"obs": 2})
        writer.flush()
        assert feed.buffer.get([0, 2])["obs"].tolist() == [1, 2]
        feed.sample(1, timeout=PATIENCE)


def connected(feed):
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    peer.connect(feed.address)
    peer.settimeout(PATIENCE)
    return peer


def send(peer, data, descriptors=()):
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    peer.sendmsg([data if isinstance(data, bytes) else json.dumps(data).encode()], rights)


def last_words(peer):
    """It returns once the feed has closed the connection."""
    words = b""
    while True:
        with contextlib.suppress(ConnectionResetError):
            if not (message := peer.recv(99_999)):
                return words.decode()
            words = message


@contextlib.contextmanager
def watched_descriptors():
    """Two to send. By the end of the block, nobody else may have them open."""
    reader, writer = os.pipe()
    yield [writer, writer]
    os.close(writer)
    os.set_blocking(reader, False)
    with open(reader, "rb", buffering=0) as pipe:
        wait_until(lambda: pipe.read() == b"")


def as_another_user():
    """The peers that the feed's thread sees are another user's."""
    return mock.patch("gpureplay._feed.listener.os", geteuid=lambda: os.geteuid() + 1)


def test_another_users_connections_are_closed_at_once_even_with_a_token(feed):
    with as_another_user(), mock.patch.object(collector, "SHORTEST_ANSWER", 10 * PATIENCE):
        for _ in range(50):
            with connected(feed) as peer:
                assert "another user" in last_words(peer)
        with pytest.raises(RuntimeError, match="belongs to another user"):
            writer_of(feed, "queued", 1).add({"obs": -1})


def test_a_writer_tells_nothing_to_another_user_who_has_taken_the_name_of_its_feed():
    with Feed(ReplayBuffer(8, device="cpu")) as feed:
        writer = writer_of(feed, "queued")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        other.bind(writer._address)
        other.listen()
        with mock.patch.object(sockets, "user_of", return_value=os.geteuid() + 1):  # noqa: SIM117
            with pytest.raises(RuntimeError, match="another user's"):
                writer.add({"obs": 1})
        with other.accept()[0] as connection:
            assert not connection.recv(999)


def test_idle_connections_hold_few_descriptors_and_keep_no_writer_out(feed):
    with contextlib.ExitStack() as stack, mock.patch.object(collector, "SHORTEST_ANSWER", 10 * PATIENCE):
        before = psutil.Process().num_fds()
        peers = [stack.enter_context(connected(feed)) for _ in range(100)]
        with writer_of(feed, "queued", 1) as writer:
            writer.add({"obs": 1})
        assert "again" in last_words(peers[0])
        assert psutil.Process().num_fds() <= before + len(peers) + collector.MOST_STRANGERS + 4
    assert feed.inserted == 2


def test_an_idle_connection_is_closed_in_the_end(feed):
    with mock.patch.object(collector, "SHORTEST_ANSWER", 0.01), connected(feed) as peer:
        assert "again" in last_words(peer)


def test_a_writer_that_was_too_slow_to_greet_connects_again(feed):
    real, slow = sockets.user_of, [True]

    def user_of(connection):
        if not connection.getsockname() and slow and slow.pop():  # at the writer's end, which has no name
            wait_until(lambda: feed._threads._collector._strangers)
            wait_until(lambda: not feed._threads._collector._strangers)
        return real(connection)

    with mock.patch.object(collector, "SHORTEST_ANSWER", 0.3), mock.patch.object(sockets, "user_of", user_of):  # noqa: SIM117
        with writer_of(feed, "queued", 1) as writer:
            writer.add({"obs": 1})
    assert feed.inserted == 2 and not slow


def test_a_writer_waits_for_its_turn_while_the_backlog_is_full(feed):
    feed._threads._collector._listener._socket.listen(0)
    writer, go = writer_of(feed, "queued", 1), threading.Event()
    with mock.patch.object(Listener, "accept", lambda *_: go.wait(PATIENCE) and ()), connected(feed):
        with mock.patch.object(waiting, "SHORTEST_ANSWER", 0), pytest.raises(TimeoutError):
            writer.add({"obs": -1}, timeout=0)
        go.set()
    with writer:
        writer.add({"obs": 1})
    assert feed.inserted == 2


GREETINGS = [b"", b"hello", b"\xff\xfe\xfd", b"[1]", b"5", b'{"token": "gu', b"[" * 100_000, b'{"token": "guess"}']


@pytest.mark.parametrize("greeting", [*GREETINGS, b'{"token": [{}]}', b"9" * 9999], ids=len)
def test_a_bad_greeting_is_dropped_with_its_descriptors(feed, greeting):
    with watched_descriptors() as descriptors, connected(feed) as peer:
        send(peer, greeting, descriptors)
        assert "ended" in last_words(peer)


def test_a_greeting_that_is_too_long_is_dropped_although_its_start_is_good(monkeypatch):
    monkeypatch.setattr(sockets, "_MOST_BYTES", 4096)
    with Feed(ReplayBuffer(8, device="cpu")) as feed:
        writer = writer_of(feed, "queued")
        feed.address = writer._address
        with connected(feed) as peer:
            send(peer, json.dumps({"token": writer._token}).encode() + b" " * 5000)
            assert "at most 4,096 bytes" in last_words(peer)
        writer.add({"obs": 1})
    assert feed.inserted == 1


REQUEST = {"number": 1, "credit": 0}
NONSENSE = [
    *GREETINGS,
    {"kind": "drain"},
    {"kind": "drain", "number": "x" * 100_000, "credit": 0},
    {"kind": "drain", "number": 1, "credit": -5},
    *({"kind": "ask", "rows": rows, **REQUEST} for rows in (0, "many", float("nan"), 10**400)),
    *({"kind": "queue", "capacity": capacity, **REQUEST} for capacity in (0, None)),
    {"kind": "schema", **REQUEST},
]


def with_a_token(feed):
    peer = connected(feed)
    send(peer, {"token": writer_of(feed, "queued", 1)._token})
    assert b"description" in peer.recv(99_999)
    return peer


def test_nonsense_from_a_writer_ends_only_its_own_connection(feed):
    for message in NONSENSE:
        with watched_descriptors() as descriptors, with_a_token(feed) as peer:
            send(peer, {"kind": "wake"}, descriptors)
            send(peer, message, descriptors)
            assert "ended" in last_words(peer)


@pytest.mark.parametrize("head", [-5, 2**62])
def test_a_queue_that_is_too_short_or_has_wild_counters_stores_nothing(feed, head):
    for size in (8, 1 << 16):
        with with_a_token(feed) as peer, tempfile.TemporaryFile(buffering=0) as file:
            file.write(array.array("q", [head]).tobytes().ljust(size, b"\0"))
            send(peer, {"kind": "queue", "capacity": 4, **REQUEST}, [file.fileno()])
            with contextlib.suppress(ConnectionError):
                send(peer, {"kind": "close", **REQUEST})
            assert ("the writer is closed" if size > 8 else "dropped") in last_words(peer)
    assert feed.inserted == 1


@pytest.mark.parametrize("free", [0, 1, 2])
def test_a_learner_without_descriptors_tells_the_writer_and_takes_it_once_it_has_some(free):
    """It runs out at the connection, at the queue's file, or at the mapping of that."""
    import resource

    def act(writer, learner):
        learner.recv()
        with pytest.raises(RuntimeError, match="ulimit -n"):
            writer.add({"obs": -1})
        learner.send("refused")
        learner.recv()
        writer.add({"obs": 1})

    (buffer := ReplayBuffer(8, device="cpu")).add({"obs": 0})
    limits, (ours, theirs), held = resource.getrlimit(resource.RLIMIT_NOFILE), multiprocessing.Pipe(), []
    with Feed(buffer) as feed, running("fork", act, feed.writer(), theirs) as actor:
        theirs.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, limits[1]))
        try:
            with contextlib.suppress(OSError):
                while True:
                    held.append(os.dup(ours.fileno()))
            for _ in range(free):
                os.close(held.pop())
            ours.send("go")
            assert ours.recv() == "refused"
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for descriptor in held:
                os.close(descriptor)
        ours.send("again")
        assert succeeds(actor)
    assert buffer.get(buffer.ids())["obs"].tolist() == [0, 1]
