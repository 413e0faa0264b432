"""The life of a task on any driver: init, distribute, release."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from gerund.errors import Code, GerundError
from gerund.plan.tasks import Task


class TaskHandler:
    """A driver subclasses this per task type. Construction is the init step."""

    task_id: int | None = None

    def distribute(self, task_id: int) -> None:
        """Hand the task to the device."""
        self.task_id = task_id

    def release(self) -> None:
        """Free what the handler holds. Safe at any point, and to call twice."""
        self.task_id = None


Handler = TypeVar("Handler", bound=TaskHandler)


def distribute_tasks(
    tasks: Sequence[Task], factory: Mapping[type[Task], Callable[[Any], Handler]]
) -> list[Handler]:
    """Initialise every task, then distribute each. A failure releases what was made."""
    handlers: list[Handler] = []
    try:
        for task in tasks:
            if type(task) not in factory:
                raise GerundError(
                    Code.UNSUPPORTED,
                    f"this device has no handler for {type(task).__name__} {task.name!r}",
                )
            handlers.append(factory[type(task)](task))
        for task_id, handler in enumerate(handlers):
            handler.distribute(task_id)
    except BaseException:
        release_tasks(handlers)
        raise
    return handlers


def release_tasks(handlers: Iterable[TaskHandler]) -> None:
    for handler in handlers:
        handler.release()
