"""One rank of a model that is spread over several devices. Rank 0 leads and answers."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.transport import Message, Stuck
from gerund.errors import Code, GerundError
from gerund.format.model import CompiledModel
from gerund.graph import Array, Value
from gerund.lower.cut.deploy import cut_graph
from gerund.lower.cut.rows import check_rows_independent
from gerund.runtime.api import Allocate, LoadOptions, RunResult
from gerund.runtime.debug.capture import Recorder
from gerund.runtime.debug.joining import Joiner, PartCapture
from gerund.runtime.debug.scope import names_in
from gerund.runtime.kv_caches import KvCaches
from gerund.runtime.model import LoadedModel, new_seed
from gerund.runtime.probe import Probe, RunFault
from gerund.runtime.signature import check_names
from gerund.runtime.state import Variables


class RankModel(LoadedModel):
    """All ranks construct theirs together. Then the others `follow` rank 0, or mirror its `run`."""

    def __init__(
        self,
        compiled: CompiledModel,
        options: LoadOptions,
        variables: Variables | None,
        group: Group,
    ) -> None:
        self._group, self.rank = group, group.rank
        # Held for a whole round, so that the messages of two callers never mix.
        self._turn = threading.RLock()
        self._resources = contextlib.ExitStack()
        self._resources.callback(group.leave)
        _, reports = self._together(lambda: self._load_part(compiled, options, variables))
        try:
            self._settle(reports)
        except GerundError:
            self.close()
            raise
        self._hide_unshared([set(report["result"]) for report in reports])
        self._capture = PartCapture(self.runner, self.device.driver)
        self._order = {
            name: position
            for position, node in enumerate(self.runner.graph.nodes())
            for inner in (node, *(n for graph in node.subgraphs for n in graph.walk()))
            for name in names_in(inner)
        }

    def _load_part(
        self, compiled: CompiledModel, options: LoadOptions, variables: Variables | None
    ) -> list[str]:
        shapes = compiled.shapes[0] if compiled.shapes else None
        self.cut, part = cut_graph(compiled.graph, self.rank, self._group.size, options.cut, shapes)
        self._whole = compiled.graph
        super().__init__(replace(compiled, graph=part.graph), options, variables, self._group)
        self._resources.callback(super().close)
        values = self.runner.graph.values()
        self._axes = {value: part.axes[value.name] for value in values if value.name in part.axes}
        return [value.name for value in self._axes if value.constant is None]

    def _hide_unshared(self, stored: list[set[str]]) -> None:
        """Fusion can differ between ranks. What not all of them store is recomputed for dumps."""
        shared = set.intersection(*stored)
        for value in [value for value in self._axes if value.name not in shared]:
            value.name, value.aliases = self.runner.graph.fresh_name(value.name), []
            del self._axes[value]

    def run(
        self,
        inputs: Mapping[str, Array],
        *,
        outputs: Collection[str] | None = None,
        allocate: Allocate | None = None,
        seed: int | None = None,
        probe: Probe | None = None,
        variables: Mapping[str, Array] | None = None,
        checkpoint: Callable[[], None] | None = None,
        caches: KvCaches | None = None,
    ) -> RunResult:
        """Every rank computes from rank 0's inputs and seed, and gets the whole outputs.

        `checkpoint` is not called: the other ranks would run on without rank 0. `caches` lends
        nothing: each rank makes its part of a cache anew.
        """
        # Rank 0 takes its variables first, so graphs that share them run in one order everywhere.
        with self._turn, self._variable_lock:
            self._check_open()
            if not self.rank:
                return self._lead_run(inputs, outputs, allocate, seed, probe, variables, checkpoint)
            if (command := self._group.listen()) is None:
                raise GerundError(Code.WORKER_FAILED, "rank 0 has closed the model")
            return self._obey_run(command, outputs)

    def _lead_run(
        self,
        inputs: Mapping[str, Array],
        outputs: Collection[str] | None,
        allocate: Allocate | None,
        seed: int | None,
        probe: Probe | None,
        variables: Mapping[str, Array] | None,
        checkpoint: Callable[[], None] | None,
    ) -> RunResult:
        try:
            inputs = self._request_check.given(inputs)
            check_names("output", outputs or (), self.runner.graph.outputs)
        except GerundError as error:
            self._group.tell(Message("run", {"refused": [error.code, error.message]}))
            raise
        seed = new_seed() if seed is None else seed
        joiner = Joiner(cast(Recorder, probe), self.runner, self._axes) if probe else None
        fields = {
            "seed": seed,
            "parts": joiner.names if joiner else [],
            "replay": variables is not None,
        }
        sent = {f"input {name}": array for name, array in inputs.items()}
        sent |= {f"variable {name}": array for name, array in (variables or {}).items()}
        self._group.tell(Message("run", fields, sent))
        settings = {"outputs": outputs, "allocate": allocate, "variables": variables}
        return self._run_together(inputs, seed, joiner, **settings)

    def follow(self) -> None:
        while command := self._group.listen():
            # Rank 0 hears of every failure and reports it.
            with contextlib.suppress(GerundError):
                if command.kind == "run":
                    self._obey_run(command, ())
                elif command.kind == "trim":
                    super().trim()
                else:
                    self._describe_together(command.fields["shapes"])

    def _obey_run(self, command: Message, outputs: Collection[str] | None) -> RunResult:
        fields = command.fields
        if "refused" in fields:
            raise GerundError(*fields["refused"])
        sent: dict[str, dict[str, Array]] = {"input": {}, "variable": {}}
        for key, array in command.arrays.items():
            kind, _, name = key.partition(" ")
            sent[kind][name] = array
        return self._run_together(
            sent["input"],
            fields["seed"],
            self._capture.watching(fields["parts"]),
            outputs=outputs,
            variables=sent["variable"] if fields["replay"] else None,
        )

    def _run_together(
        self,
        inputs: Mapping[str, Array],
        seed: int,
        probe: Joiner | PartCapture | None,
        **settings: Any,
    ) -> RunResult:
        results: list[RunResult] = []

        def run_own_part() -> Sequence[str]:
            results.append(LoadedModel.run(self, inputs, seed=seed, probe=probe, **settings))
            return results[0].tripped

        parts, reports = self._together(run_own_part, probe)
        if isinstance(probe, Joiner):
            probe.join(parts)
        self._settle(reports)
        trips = [(name, rank) for rank, report in enumerate(reports) for name in report["result"]]
        trips.sort(key=lambda trip: self._order.get(trip[0], len(self._order)))
        self.troubled_rank = trips[0][1] if trips else 0
        tripped = list(dict.fromkeys(name for name, _ in trips))
        if isinstance(probe, Joiner):
            probe.leave(tripped)
        return replace(results[0], tripped=tripped)

    def trim(self) -> None:
        with self._turn:
            super().trim()
            self._group.tell(Message("trim", {}))

    def check_batchable(self) -> None:
        check_rows_independent(self._whole)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"cut": self.cut, "ranks": self._group.size}

    def describe_plan(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, Any]:
        """Rank 0's plan, with the cut and each device's memory and collectives."""
        given = {name: list(shape) for name, shape in (shapes or {}).items()}
        with self._turn:
            self._check_open()
            self._group.tell(Message("describe", {"shapes": given}))
            return self._describe_together(given)

    def _describe_together(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
        plans: list[dict[str, Any]] = []

        def describe_own_part() -> dict[str, Any]:
            plans.append(LoadedModel.describe_plan(self, shapes))
            segments = [s for s in plans[0]["segments"] if s["kind"] == "planned"]
            tasks = [task for segment in segments for task in segment["tasks"]]
            return {
                "rank": self.rank,
                "threads": self.device.driver.threads,
                "weight_bytes": _weight_bytes(self.compiled.graph.values()),
                "arena_bytes": max((segment["arena_bytes"] for segment in segments), default=0),
                "collectives": dict(
                    Counter(t["op_type"] for t in tasks if t["kind"] == "collective")
                ),
            }

        _, reports = self._together(describe_own_part)
        self._settle(reports)
        return plans[0] | {"cut": self.cut, "devices": [report["result"] for report in reports]}

    def _together(
        self, work: Callable[[], object], probe: Joiner | PartCapture | None = None
    ) -> tuple[list[Mapping[str, Array]], list[Mapping[str, Any]]]:
        """Do this rank's share of a round. Returns each rank's captured parts, and its report."""
        report: dict[str, Any]
        unexpected = None
        try:
            report = {"result": work()}
        except Stuck as stuck:
            report = {"stuck": str(stuck)}
        except GerundError as error:
            task = error.task if isinstance(error, RunFault) else None
            report = {"error": [error.code, error.message], "task": task}
        except Exception as error:
            unexpected = error
            report = {"error": [Code.INTERNAL, f"rank {self.rank} failed: {error!r}"], "task": None}
        except BaseException:
            # The others would wait for this rank for ever.
            self.close()
            raise
        ended = self._group.finish(
            report, probe.parts() if isinstance(probe, PartCapture) else None
        )
        if unexpected and not self.rank:
            raise unexpected
        return [message.arrays for message in ended], [message.fields for message in ended]

    def _settle(self, reports: Sequence[Mapping[str, Any]]) -> None:
        """Raise, alike on every rank, the first rank's error or else a deadlock."""
        for rank, report in enumerate(reports):
            if "error" in report:
                self.troubled_rank, error = rank, GerundError(*report["error"])
                raise error if report["task"] is None else RunFault(error, report["task"])
        if any("stuck" in report for report in reports):
            states = (
                f"rank {rank} "
                + (f"waits in {report['stuck']}" if "stuck" in report else "is done")
                for rank, report in enumerate(reports)
            )
            raise GerundError(Code.INVALID_MODEL, f"deadlock: {'; '.join(states)}")

    def close(self) -> None:
        with self._turn:
            self._resources.close()


def _weight_bytes(values: Sequence[Value]) -> int:
    arrays = {id(value.constant): value.constant for value in values}
    return sum(array.nbytes for array in arrays.values() if array is not None)
