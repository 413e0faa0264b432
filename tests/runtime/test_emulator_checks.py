"""Each check of the emulator, on a plan that is broken on purpose."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from gerund.drivers.handlers import TaskHandler, distribute_tasks
from gerund.errors import GerundError
from gerund.plan.tasks import EventRecord, EventWait, HostTask, Task
from tests.runtime.support import floats, load

DIAMOND = """g (float[8] x) => (float[8] y) {
  [first] a = Relu(x)
  [left] l = Neg(a)
  [right] r = Abs(a)
  [join] y = Sub(l, r)
}"""


@pytest.fixture
def diamond():
    with load(DIAMOND, optimisation=0) as model:
        yield model


def tasks_of(model):
    return list(model.device.plans.latest(model.runner.stages[0]).plan.tasks)


def launch(model, tasks, seed):
    slots = [floats(8), np.empty(8, np.float32)]
    model.device.driver.distribute(tasks).launch(slots, seed)
    return slots[1]


def complaints(model, tasks):
    messages = set()
    for seed in range(20):
        with pytest.raises(GerundError) as caught:
            launch(model, tasks, seed)
        messages.add(caught.value.message)
    return messages


def test_a_sound_plan_gives_one_answer_in_any_order(diamond):
    tasks = tasks_of(diamond)
    streams = {task.name: task.stream for task in tasks}
    assert streams["left"] != streams["right"]
    assert sum(isinstance(task, EventWait) for task in tasks) == 2
    for seed in range(20):
        np.testing.assert_array_equal(launch(diamond, tasks, seed), -2 * np.maximum(floats(8), 0))


def test_a_missing_wait_is_a_race(diamond):
    tasks = [task for task in tasks_of(diamond) if task.name != "wait for first"]
    messages = complaints(diamond, tasks)
    assert any(m.startswith("race") and "'first'" in m and "'right'" in m for m in messages)
    # The other interleaving: the reader gets there first.
    assert any("'right' reads 'a' from unwritten memory" in m for m in messages)


def test_memory_shared_between_unordered_streams_is_a_race(diamond):
    tasks = tasks_of(diamond)
    left, right = (next(t for t in tasks if t.name == name) for name in ("left", "right"))
    moved = right.outputs[0]._replace(offset=left.outputs[0].offset)
    tasks[tasks.index(right)] = replace(right, outputs=(moved,))
    for message in complaints(diamond, tasks):
        assert message.startswith("race")
        assert "'left'" in message
        assert "'right'" in message


def test_a_dropped_producer_is_an_unwritten_read(diamond):
    tasks = [task for task in tasks_of(diamond) if task.name != "left"]
    assert complaints(diamond, tasks) == {"task 'join' reads 'l' from unwritten memory"}


def test_memory_reused_too_early_is_an_unwritten_read(diamond):
    first, left, right, join = (
        replace(task, stream=0) for task in tasks_of(diamond) if isinstance(task, HostTask)
    )
    right = replace(right, outputs=(right.outputs[0]._replace(offset=left.outputs[0].offset),))
    (message,) = complaints(diamond, [first, left, right, join])
    assert message.endswith("reads 'l' from unwritten memory: task 'right' left 'r' there")


def test_a_missing_record_is_a_deadlock(diamond):
    tasks = [task for task in tasks_of(diamond) if task.name != "record first"]
    (message,) = complaints(diamond, tasks)
    assert message.startswith("deadlock")
    assert "'wait for first' on stream 1 waits for event 0" in message


def test_an_unknown_task_type_releases_what_was_made():
    @dataclass(frozen=True)
    class Strange(Task):
        pass

    released = []

    class Handler(TaskHandler):
        def __init__(self, task):
            self.name = task.name

        def release(self):
            released.append((self.name, self.task_id))

    with pytest.raises(GerundError, match="no handler for Strange 'odd'"):
        distribute_tasks([EventRecord("fine", 0, 0), Strange("odd", 0)], {EventRecord: Handler})
    assert released == [("fine", None)]
