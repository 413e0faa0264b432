"""The parts of the page that shows one version of a model as a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import trio

from gerund.errors import GerundError
from gerund.wire.codec import Fields
from gerund.wire.reports import OverflowGroup, OverflowReport
from gerund.wire.selection import Selection
from gerund_client.ui import colouring
from gerund_client.ui.atlas import Atlas
from gerund_client.ui.folding import operators_in
from gerund_client.ui.history import Served, Step
from gerund_client.ui.levels import Level
from gerund_client.ui.reports import describe_report, step_of
from gerund_client.ui.selections import LIVE_RATE, PAUSED_RATE, selections
from gerund_client.ui.spelling import Speller
from gerund_client.ui.tensor_panel import TensorPanel
from gerund_client.ui.timeline import describe_timeline, paused_step
from gerund_client.ui.view import View
from gerund_client.ui.workbench import Workbench

_CAN_BE_DUMPED = ("stored", "hidden")
_COLOURS = (*colouring.BY_STATISTICS, "time", "error", "none")


@dataclass(frozen=True, slots=True)
class Focus:
    """A view, with its names looked up."""

    view: View
    level: Level
    operator: int | None
    # The picked tensor's name, if dumps can show it.
    tensor: str | None
    colour: str


class GraphPage:
    def __init__(self, bench: Workbench, model: Served, loaded_at: float, atlas: Atlas) -> None:
        self.model, self.loaded_at, self.atlas, self._bench = model, loaded_at, atlas, bench
        self._level = Level(atlas, atlas.root)
        self._speller = Speller(bench.client)
        self._panel = TensorPanel(self._speller)
        self._report: tuple[OverflowReport, Step] | None = None
        self._matches: tuple[str, list[Fields]] = "", []

    async def focus(self, view: View) -> Focus:
        atlas = self.atlas
        number = atlas.by_key.get(view.op)
        fold = atlas.folds.get(view.fold, atlas.root) if number is None else atlas.homes[number]
        if fold is not self._level.fold:
            self._level = await trio.to_thread.run_sync(Level, atlas, fold)
        tensor = None
        if number is not None:
            op = atlas.operators[number]
            listed = (atlas.tensors[place] for place in (*op.outputs, *op.inputs))
            names = [tensor.name for tensor in listed if tensor.kind in _CAN_BE_DUMPED]
            tensor = view.tensor if view.tensor in names else next(iter(names), None)
        colour = view.colour if view.colour in _COLOURS else _COLOURS[0]
        return Focus(view, self._level, number, tensor, colour)

    def selections(self, focus: Focus) -> list[tuple[Served, Selection]]:
        view = focus.view
        if view.report or (view.step and not view.is_on_own_request):
            return []
        rate = PAUSED_RATE if view.step else LIVE_RATE
        wanted = selections(focus.level, focus.colour, focus.tensor, rate, self._bench.own_requests)
        return [(self.model, selection) for selection in wanted]

    async def parts(self, focus: Focus, groups: Sequence[OverflowGroup]) -> Fields:
        view, bench = focus.view, self._bench
        answer = bench.answers.get(view.model)
        answer = answer if answer and answer.model == self.model else None
        steps = bench.history.steps(self.model)
        paused = paused_step(view, steps, answer)
        # The steps that a part may show, the preferred one first.
        shown = ([paused] if paused else []) if view.step else steps[::-1]
        tensor, report = focus.tensor, None
        if view.report:
            report, shown, tensor = await self._open_report(view)
            steps = []
        if view.search != self._matches[0]:
            self._matches = (
                view.search,
                await trio.to_thread.run_sync(self.atlas.search, view.search),
            )
        is_lost = focus.operator is None and (view.op or view.fold not in self.atlas.folds)
        return {
            "level": focus.level.drawing,
            "colours": self._colours(focus, shown),
            "flags": _flags(focus.level, groups),
            "operator": self._operator(focus),
            "lost": (view.op or view.fold) if is_lost else None,
            "tensor": tensor and await self._tensor(tensor, view, shown, steps),
            "report": report,
            "timeline": await describe_timeline(view, steps, paused, self._speller),
            "matches": {"search": self._matches[0], "found": self._matches[1]},
            "sender": {"text": self.atlas.outline.text},
            "answer": answer and answer.to_data(),
        }

    async def _open_report(self, view: View) -> tuple[Fields, list[Step], str | None]:
        try:
            if not self._report or self._report[0].id != view.report:
                found = await self._bench.client.overflow_report(view.report)
                self._report = found, await trio.to_thread.run_sync(step_of, found)
        except GerundError as error:
            return {"problem": error.message}, [], None
        report, step = self._report
        tensor = next(
            (n for n in (view.tensor, report.record.tensor_name) if step.record_of(n)), None
        )
        return describe_report(report, self.model.checksum), [step], tensor

    def _colours(self, focus: Focus, shown: Sequence[Step]) -> Fields | None:
        level = focus.level
        if focus.colour == "error":
            compared = self._bench.comparisons.get(self.model.name)
            return compared and colouring.by_error(level, compared[1])
        for step in shown:
            if focus.colour == "time" and step.tasks:
                return colouring.by_time(level, step.tasks)
            statistics = step.statistics | step.tensors if focus.view.report else step.statistics
            if focus.colour in colouring.BY_STATISTICS and statistics:
                scale = colouring.by_statistics(level, focus.colour, statistics)
                if scale["shades"]:
                    return scale
        return None

    def _operator(self, focus: Focus) -> Fields | None:
        if focus.operator is None:
            return None
        described = self.atlas.describe(focus.operator)
        compared = self._bench.comparisons.get(self.model.name) if focus.colour == "error" else None
        errors = (
            (t for t in compared[1].tensors if t.op_name == described["name"]) if compared else ()
        )
        return described | {"errors": [[*found.cells(), found.remark] for found in errors]}

    async def _tensor(
        self, name: str, view: View, shown: Sequence[Step], steps: Sequence[Step]
    ) -> Fields:
        whole = (step for step in shown if name in step.tensors)
        measured = (step for step in shown if name in step.statistics)
        step = next(whole, None) or next(measured, None)
        if step is None:
            return {"name": name, "seen": None}
        is_image = name in self.atlas.images
        seen = await self._panel.describe(step, name, view.slice, steps, is_image=is_image)
        return {"name": name, "seen": seen | {"checksum": self.model.checksum}}


def _flags(level: Level, groups: Sequence[OverflowGroup]) -> dict[int, str]:
    """For each box with an operator that a report blames, the latest cause."""
    causes = {group.op_name: group.cause for group in reversed(groups)}
    operators = level.atlas.operators
    return {
        box: causes[operators[number].name]
        for box, child in (level.children.items() if causes else ())
        for number in operators_in(child)
        if operators[number].name in causes
    }
