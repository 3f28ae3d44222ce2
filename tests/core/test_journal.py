"""What a recorder writes is what a reader gets, however long the job and whatever happens to the files."""

import os
from random import Random

import pytest

from rankwatch import Call, State
from rankwatch.journal import layout
from rankwatch.journal.reader import JournalReader
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record import Recorder


class Journal:
    def __init__(self, folder):
        self.recorder = Recorder(str(folder), Plugins(IN_RANKS, pytest.fail))
        self.recorder.monitor.start = lambda: None
        self.recorder.join("test", 1, 3)
        self.group = self.recorder.declare("default", range(3))
        self.stem = folder / os.path.basename(self.recorder.files.stem)
        self.ring, self.notes = self.stem.with_suffix(".ring"), self.stem.with_suffix(".notes")

    def begin(self, call, group=None):
        return self.recorder.begin(group or self.group, "gloo", call)

    def call(self, call, group=None):
        self.recorder.finish(self.begin(call, group))

    def read(self):
        reader = JournalReader(self.stem.parent, self.stem.name)
        reader.read()
        return reader


@pytest.fixture
def journal(tmp_path, each_recorder):
    return Journal(tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        Call("reduce", "float8_e4m3fnuz", 2**40, "product", root=2),
        Call("send", "int64", 3, peer=0, tag=2**31),
        Call("all_to_all", "bfloat16", 6, send_splits=(1, 2, 3), recv_splits=(4, 0, 6)),
    ],
    ids=lambda call: call.op,
)
def test_task_is_read_as_it_was_issued(journal, call):
    journal.begin(call)
    (task,) = journal.read().ring.tasks
    assert Call(**{name: getattr(task, name) for name in Call.__slots__}) == call
    assert (task.rank, task.seq, task.state, task.blocked) == (1, 1, State.ISSUED, True)
    assert task.group.members == (0, 1, 2) and __file__ in {frame.file for frame in task.stack}


def test_unfinished_task_and_a_quiet_groups_count_outlive_the_ring(journal):
    quiet = journal.recorder.declare("quiet", [0, 1])
    journal.call(Call("barrier"), quiet)
    journal.begin(Call("recv", peer=0))
    size = journal.ring.stat().st_size
    for _ in range(2 * layout.SLOTS):
        journal.call(Call("all_reduce"))
    ring = journal.read().ring
    assert [task.op for task in ring.tasks if task.op != "all_reduce"] == ["recv"]
    counts = {channel.group: head.seq for channel, head in ring.heads[0].items() if channel.source < 0}
    assert counts == {quiet.info.key: 1, journal.group.info.key: 2 * layout.SLOTS}
    assert journal.ring.stat().st_size == size


def test_oldest_task_is_kept_when_all_are_unfinished(journal):
    for _ in range(layout.SLOTS + 10):
        journal.begin(Call("barrier"))
    reader = journal.read()
    assert (reader.ring.tasks[0].seq, reader.ring.tasks[-1].seq, reader.damage) == (1, layout.SLOTS + 10, [])


def test_endless_tags_leave_room_for_a_new_group(journal):
    for tag in range(layout.CHANNELS + 1):
        journal.call(Call("send", peer=0, tag=tag))
    journal.call(Call("barrier"), journal.recorder.declare("late", [0, 1]))
    ring = journal.read().ring
    assert ring.overflowed and [task.seq for task in ring.tasks[-2:]] == [0, 1]


def test_refused_call_gives_its_number_back(journal):
    journal.recorder.fail(journal.begin(Call("all_reduce")), ValueError("a sparse tensor"))
    journal.call(Call("barrier"))
    assert [(task.seq, task.state) for task in journal.read().ring.tasks] == [(0, State.ABORTED), (1, State.FINISHED)]


def test_reader_that_follows_a_journal_agrees_with_a_fresh_one(journal):
    random, follower, unfinished = Random(0), journal.read(), []
    for _ in range(12):
        for _ in range(random.randrange(1000)):
            unfinished.append(journal.begin(Call("send", peer=0, tag=random.randrange(5))))
            if random.random() < 0.95:
                journal.recorder.finish(unfinished.pop(random.randrange(len(unfinished))))
        follower.read()
        assert follower.ring == journal.read().ring


def test_torn_slot_is_rejected_and_the_others_are_used(journal):
    for _ in range(3):
        journal.call(Call("barrier"))
    with open(journal.ring, "r+b") as file:
        file.seek(layout.SLOTS_AT + layout.SLOT.size + 8)
        file.write(b"\x07")
    reader = journal.read()
    assert [task.seq for task in reader.ring.tasks] == [1, 3]
    assert reader.damage == [f"journal {journal.ring.name} has 1 unreadable records"]


def test_half_written_note_is_no_damage(journal):
    journal.call(Call("barrier"))
    with open(journal.notes, "ab") as file:
        file.write(layout.pack_note({"kind": "uncounted", "group": 1})[:20])
    reader = journal.read()
    assert (len(reader.ring.tasks), reader.damage, reader.notes.uncounted) == (1, [], set())


def test_ring_takes_its_disk_space_at_once(journal):
    assert journal.ring.stat().st_blocks * 512 >= layout.RING_SIZE
