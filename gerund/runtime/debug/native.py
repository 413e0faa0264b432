"""Recomputes hidden values with native kernels, once numpy has spent long enough on them."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, cast

from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.threads import connect_threads
from gerund.errors import GerundError
from gerund.graph import Graph, Node, Value
from gerund.graph.dtypes import HALF_TYPES
from gerund.graph.ir import copy_node, copy_value
from gerund.ops import find_operator
from gerund.plan.segments import Segment
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug.attention_weights import is_weights_node
from gerund.runtime.debug.capture import Capture, Recorder
from gerund.runtime.debug.demand import Demand, Needs
from gerund.runtime.debug.instrument import TappedPrograms
from gerund.runtime.debug.scope import Scope
from gerund.runtime.device import Device
from gerund.runtime.probe import Run
from gerund.runtime.runner import GraphRunner

# A look at a step or two is over before the kernels would be compiled.
NUMPY_SECONDS = 0.2


class Recomputed(NamedTuple):
    """A run of the hidden operators, and its value for each hidden one that was asked for."""

    capture: Capture
    twins: Mapping[Value, Value]


class NativeReplay:
    """For one demand. The owner must call `close`."""

    def __init__(self, scope: Scope, demand: Demand, options: LoadOptions) -> None:
        self._scope, self._wanted = scope, demand.hidden
        self._options = replace(options, guard=False, preparation=None)
        self._nodes = [stop.node for stop in demand.stops if stop.recompute]
        self._is_possible = bool(
            options.device == "cpu" and self._nodes and all(map(_is_plain, self._nodes))
        )
        self._numpy_seconds = 0.0
        self._program: Future[_Program] | None = None

    def note_numpy_time(self, seconds: float) -> None:
        self._numpy_seconds += seconds
        if self._is_possible and not self._program and self._numpy_seconds >= NUMPY_SECONDS:
            # Compiling takes seconds, in which the model must go on serving.
            builder = ThreadPoolExecutor(1, "gerund recomputation")
            arguments = self._scope, self._nodes, self._wanted, self._options
            self._program = builder.submit(_Program, *arguments)
            builder.shutdown(wait=False)

    def run(self, capture: Capture) -> Recomputed | None:
        """None leaves this call to numpy."""
        if not (self._program and self._program.done()) or self._program.exception():
            return None
        try:
            return self._program.result().run(capture)
        except (GerundError, MemoryError):
            # A node that passes removed as dead may fail on these inputs. Numpy loses only that.
            return None

    def close(self) -> None:
        if self._program:
            self._program.add_done_callback(_close)
        self._program, self._is_possible = None, False


def _close(program: "Future[_Program]") -> None:
    if not program.exception():
        program.result().close()


def _is_plain(node: Node) -> bool:
    """Hidden float16 must stay unrounded, which a task that stores it cannot do."""
    operator = find_operator(node)
    if not operator or operator.random or operator.name in ("Assign", "Variable"):
        return False
    is_rounded = any(value and value.dtype in HALF_TYPES for value in node.outputs)
    return not (is_rounded or node.subgraphs or node.touches_objects or is_weights_node(node))


class _Program:
    """The operators as an unfused graph from stored values, read through taps like any other.

    It has a driver of its own, so that its kernels and packed weights go when the watchers do.
    """

    def __init__(
        self, scope: Scope, nodes: Sequence[Node], wanted: Needs, options: LoadOptions
    ) -> None:
        self._scope = scope
        graph, self._sources = _graph_of(scope, nodes)
        self._device = device = Device(options, Group(*connect_threads(1)))
        self._programs = TappedPrograms(device.driver)
        try:
            self._runner = GraphRunner(graph, device, fuse=False)
            device.prepare(stage for stage in self._runner.stages if isinstance(stage, Segment))
            lowered = {n: v for v in self._runner.graph.values() for n in (v.name, *v.aliases)}
            twins = self._twins = {value: lowered[value.name] for value in wanted.statistics}
        except BaseException:
            self.close()
            raise
        self._needs = Needs(
            statistics=set(twins.values()),
            copies={twins[value] for value in wanted.copies},
            bins={twins[value]: bins for value, bins in wanted.bins.items()},
        )

    def run(self, capture: Capture) -> Recomputed | None:
        captures: list[Capture] = []
        needs = {self._runner: (self._scope, self._needs)}
        run = Run(capture.run.seed, {}, Recorder(needs, self._programs, captures.append))
        self._runner.call([capture.arrays[source] for source in self._sources], run)
        (recomputed,) = captures
        captures.clear()
        is_whole = self._needs.statistics <= recomputed.statistics.keys()
        return Recomputed(recomputed, self._twins) if is_whole else None

    def close(self) -> None:
        self._programs.clear()
        self._device.close()


def _graph_of(scope: Scope, nodes: Sequence[Node]) -> tuple[Graph, list[Value]]:
    """A graph of the nodes, and the captured value for each of its inputs."""
    graph, sources = Graph("recomputation"), []
    copies: dict[Value, Value] = {}
    for node in nodes:
        local = {}
        for written, value in zip(node.inputs, scope.operands(node), strict=True):
            if value and value not in copies:
                twin = scope.twins.get(value, value)
                copies[value] = Value(value.name, value.dtype, value.shape, twin.constant)
                if twin.constant is None:
                    graph.add_input(copies[value])
                    sources.append(twin)
            if written:
                local[written] = copies[cast(Value, value)]
        for output in filter(None, node.outputs):
            local[output] = copy_value(output)
            if scope.is_hidden(output):
                copies[output] = local[output]
            else:
                # Its readers take what the run stored.
                local[output].name = graph.fresh_name(f"{output.name}/again")
        graph.add(copy_node(node, local))
    return graph, sources
