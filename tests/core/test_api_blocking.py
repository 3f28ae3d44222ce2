"""What `rankwatch.backend` offers for libraries that block, with threads in place of ranks."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankwatch import CommError, GroupClosed
from rankwatch.backend import BlockingWork, Declaration, Request, StoreBackend
from rankwatch.backend.blocking import BlockingConnection, ControlServer, Pool

LIMIT = 30


class DictStore(dict):
    set = dict.__setitem__

    def check(self, keys):
        return all(key in self for key in keys)

    def multi_get(self, keys):
        return [self[key] for key in keys]


class Rank(StoreBackend):
    """Its library's calls do nothing but leave a trace."""

    place = describe = allocate = from_numpy = to_numpy = None

    def __init__(self, rank, store):
        super().__init__()
        self.rank, self.shared, self.entered = rank, store, []
        self.server, self.pool = ControlServer("127.0.0.1"), Pool(lambda channel: lambda id: (channel.members, id))

    def open_store(self):
        return self.shared

    def connect(self, key):
        group = Declaration("trio", (0, 1, 2), self.rank, LIMIT, key.ljust(32, "0"))
        return BlockingConnection(self, self.server, group, self.pool, self.call)

    def call(self, native, channel, request):
        self.entered.append((request.op, native))


@pytest.fixture
def ranks():
    store = DictStore()
    made = [Rank(rank, store) for rank in range(3)]
    yield made
    for rank in made:
        rank.server.close()


@contextlib.contextmanager
def connected(ranks, key="a"):
    with ThreadPoolExecutor(len(ranks)) as threads:
        connections = list(threads.map(lambda rank: rank.connect(key), ranks))
    try:
        yield connections
    finally:
        for connection in connections:
            connection.close()


def all_reduce(connection, count=4):
    return connection.run(Request("all_reduce", "cpu", "float32", count, reduce_op="sum"))


def test_no_member_enters_a_call_before_all_have_made_it(ranks):
    with connected(ranks) as (*early, late):
        works = [all_reduce(connection) for connection in early]
        assert not works[0].wait(0.05) and not any(rank.entered for rank in ranks)
        assert all(work.wait(LIMIT) for work in [all_reduce(late), *works])
    assert len(ranks[0].entered) == 1 and ranks[0].entered == ranks[1].entered == ranks[2].entered


def test_call_with_other_arguments_fails_and_is_never_entered(ranks):
    with connected(ranks) as connections:
        works = [all_reduce(connection, count) for connection, count in zip(connections, (4, 4, 5), strict=True)]
        for work in works:
            with pytest.raises(CommError, match=r"made another call than this all_reduce|has ended, left the group"):
                work.wait(LIMIT)
    assert not any(rank.entered for rank in ranks)


def test_abort_fails_the_peers_calls_and_refuses_later_ones(ranks):
    with connected(ranks) as (waiting, aborting, _):
        work = all_reduce(waiting)
        aborting.abort()
        with pytest.raises(CommError, match="rank 1 has ended, left the group or cannot be reached"):
            work.wait(LIMIT)
        with pytest.raises(GroupClosed, match="group trio was aborted"):
            all_reduce(aborting)


def test_message_passes_a_waiting_collective_on_a_native_group_of_its_two_ranks(ranks):
    with connected(ranks) as (sender, _, receiver):
        collective = all_reduce(sender)
        works = [sender.run(Request("send", peer=2)), receiver.run(Request("recv", peer=0))]
        assert all(work.wait(LIMIT) for work in works) and not collective.poll()
    assert [(op, members) for op, (members, _) in ranks[0].entered] == [("send", (0, 2))]


def test_next_group_of_the_same_members_reuses_the_native_group(ranks):
    for key in "ab":
        with connected(ranks, key) as connections:
            assert all(work.wait(LIMIT) for work in [all_reduce(connection) for connection in connections])
    first, second = ranks[0].entered
    assert first == second


def test_no_member_enters_the_librarys_constructor_if_one_has_failed_to_prepare(ranks):
    def prepare(channel):
        if channel.position == 2:
            raise CommError("no store answers")
        return entered.append

    entered = []
    for rank in ranks:
        rank.pool = Pool(prepare)
    with connected(ranks) as connections:
        works = [all_reduce(connection) for connection in connections]
        with pytest.raises(CommError, match="no store answers"):
            works[2].wait(LIMIT)
        connections[2].abort()
        for work in works[:2]:
            with pytest.raises(CommError, match="has ended, left the group"):
                work.wait(LIMIT)
    assert not entered


def test_notices_are_the_latest_of_those_who_have_posted(ranks):
    for notice in (b"old", b"new"):
        ranks[2].post("topic", notice, [0])
    assert ranks[0].notices("topic", [1, 2]) == {2: b"new"}


def test_store_that_cannot_be_reached_raises_comm_error(ranks, monkeypatch, tmp_path):
    monkeypatch.setattr(ranks[0], "open_store", (tmp_path / "absent").read_bytes)
    with pytest.raises(CommError, match=r"cannot connect: .*absent.* Rank 0 hosts the store"):
        ranks[0].post("topic", b"notice", [1])


def test_blocking_call_is_polled_through_one_thread_and_keeps_its_error():
    class Failing(BlockingWork):
        def block(self):
            release.wait(LIMIT)
            raise RuntimeError("the link went down")

    release, threads = threading.Event(), set()
    work = Failing(threads)
    assert not work.poll() and not work.poll() and len(threads) == 1
    release.set()
    for _ in range(2):
        with pytest.raises(CommError, match="the call failed: the link went down"):
            work.wait(LIMIT)


@pytest.mark.parametrize(
    ("asked", "sent", "received"),
    [
        (Request("all_to_all", count=6), (2, 2, 2), (2, 2, 2)),
        (Request("all_to_all", count=6, send_splits=(1, 2, 3), recv_splits=(0, 2, 4)), (1, 2, 3), (0, 2, 4)),
        (Request("gather", count=5, root=1), (0, 5, 0), (5, 5, 5)),
        (Request("scatter", count=5, root=2), (0, 0, 0), (0, 0, 5)),
    ],
)
def test_request_says_what_rank_1_sends_to_and_receives_from_each_member(asked, sent, received):
    assert asked.splits(1, 3) == (sent, received)
