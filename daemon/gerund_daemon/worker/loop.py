"""The worker's conversation with the daemon: one `load`, then runs, questions and steps in turn."""

import errno
import gc
import math
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, NoReturn

from gerund.errors import Code, GerundError
from gerund.format.model import CompiledModel
from gerund.runtime.api import LoadOptions
from gerund.runtime.description import slow_operators
from gerund.runtime.load_cache import load_gem
from gerund.runtime.loading import mpi_size, threads_per_rank
from gerund.runtime.model import LoadedModel
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.devices import parse_devices
from gerund.wire.link import Link
from gerund.wire.messages import failure
from gerund.wire.models import ModelOptions
from gerund_daemon.worker import ranks
from gerund_daemon.worker.debug.debugger import Debugger
from gerund_daemon.worker.faults import as_gerund_error, log_or_exit
from gerund_daemon.worker.generation.generator import Generator, refusal
from gerund_daemon.worker.generation.language import BareTokens
from gerund_daemon.worker.inbox import Inbox
from gerund_daemon.worker.inference import Answer, Inference
from gerund_daemon.worker.reclaiming import trim_heap
from gerund_daemon.worker.warm_up import warm_up

if TYPE_CHECKING:
    from gerund_daemon.worker.text.embedding import Embedder
    from gerund_daemon.worker.text.language import ModelLanguage

_OBJECTS_PER_COLLECTION = 5000
# Waking the daemon takes a core from the model, so what is sent within this time goes together.
_GATHER_SECONDS = 0.005


def serve(sock: socket.socket) -> None:
    if mpi_size() > 1 and ranks.join():
        _follow()
    link = Link(sock)
    frames = Inbox(link)
    with suppress(ConnectionError):
        request = next(frames).header
        try:
            _check_version(request["version"], version("gerund"))
            if mpi_size() > 1:
                ranks.share_request(request)
            worker = _Worker(link, frames, request)
        except Exception as error:
            log_or_exit(error)
            link.send(failure(request["id"], as_gerund_error(error)))
            # The daemon ends us; exiting first would read as a crash.
            for _ in frames:
                pass
        else:
            link.send({"id": request["id"], "result": worker.signature})
            worker.serve(frames)


def _follow() -> NoReturn:
    request = ranks.share_request(None)
    try:
        model = _load(request)
    except GerundError:
        # Rank 0 tells the daemon why, and the daemon ends us.
        threading.Event().wait()
    else:
        _resume_collecting()
        model.follow()
    # Leaving without MPI's farewell makes mpiexec end the other ranks, so the daemon restarts all.
    os._exit(1)


def _resume_collecting() -> None:
    """Collections in the middle of a request need not walk the graph, nor each new plan at once."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()


def _check_version(daemon: str, installed: str) -> None:
    if daemon != installed:
        raise GerundError(
            Code.VERSION_MISMATCH,
            f"the running daemon is Gerund {daemon} but its workers are now Gerund {installed}; "
            "restart the daemon",
        )


class _Worker:
    def __init__(self, link: Link, inbox: Inbox, request: Fields) -> None:
        options, limits = ModelOptions.from_wire(request["options"]), request["limits"]
        self._link, self._inbox = link, inbox
        self._gather_until = 0.0
        self._model = model = _load(request)
        compiled = model.compiled
        if options.max_batch > 1:
            model.check_batchable()
        warm_up(model, compiled)
        self._debugger = Debugger(model, compiled, options, self._emit, inbox.check_wanted)
        self._inference = Inference(model, self._debugger, limits)
        self._language = _language_of(compiled)
        language = self._language or BareTokens()
        self._make_generator = partial(
            Generator, model, language, self._debugger, self._inference.reclaimer, limits
        )
        # Made for the first request, since most models never get one.
        self._generator: Generator | None = None
        self._embedder: Embedder | None = None
        self.signature = {
            "checksum": compiled.checksum,
            "inputs": [asdict(spec) for spec in model.inputs],
            "outputs": [asdict(spec) for spec in model.outputs],
            "precision": model.device.precision,
            "slow_operators": slow_operators(model.describe()),
        }
        _resume_collecting()
        if self._language:
            # Parsing a tokenizer frees more memory than the tokenizer keeps.
            trim_heap()

    def serve(self, frames: Inbox) -> None:
        reclaimer = self._inference.reclaimer
        while True:
            next_step = self._generator.next_step if self._generator else math.inf
            due = min(reclaimer.deadline, next_step)
            if due == math.inf or frames.wait(due):
                self._serve_next(frames)
                continue
            # Only those that are here now, so that a flood of them cannot keep a step waiting.
            last = frames.taken + frames.count_arrived()
            while frames.taken < last:
                self._serve_next(frames)
            if reclaimer.deadline <= (now := time.monotonic()):
                reclaimer.review(now)
            if self._generator and next_step <= now:
                self._step(self._generator)

    def _serve_next(self, frames: Iterator[Frame]) -> None:
        batch = [next(frames)]
        if batch[0].header["op"] == "generate":
            self._generate(batch[0].header)
            return
        if (op := batch[0].header["op"]) not in ("infer", "embed"):
            # Those of the latest steps may be for a subscriber that this removes.
            self._send_records()
            self._answer(batch[0].header | {"payload": batch[0].payload})
            return
        while "more" in batch[-1].header:
            batch.append(next(frames))
        if op == "infer":
            for header, buffers in self._inference.answers(batch):
                self._link.send(header, buffers)
        else:
            # The daemon sends the next batch on reading the last answer, so all go together.
            for header, buffers in self._embed(batch):
                self._link.gather(header, buffers)
            self._link.send_gathered()
        self._send_records()

    def _embed(self, batch: Sequence[Frame]) -> list[Answer]:
        try:
            self._embedder = self._embedder or self._make_embedder()
            return self._embedder.answers(batch)
        except Exception as error:
            log_or_exit(error)
            return [(failure(None, as_gerund_error(error)), ())] * len(batch)

    def _make_embedder(self) -> "Embedder":
        if self._language is None:
            message = "this model has no tokenizer; load a folder that has its tokenizer.json"
            raise GerundError(Code.UNSUPPORTED, message)
        from gerund_daemon.worker.text.embedding import Embedder

        def between_runs() -> None:
            self._send_records()
            self._inbox.check_wanted()

        return Embedder(self._model, self._language, self._inference, between_runs)

    def _generate(self, request: Fields) -> None:
        try:
            self._generator = self._generator or self._make_generator()
            self._generator.add(request)
        except Exception as error:
            log_or_exit(error)
            self._link.send(*refusal(request["job"], error))

    def _step(self, generator: Generator) -> None:
        generator.step()
        is_urgent = generator.is_urgent
        if frames := generator.report():
            for header, buffers in frames:
                self._link.gather(header, buffers)
            if is_urgent:
                self._link.send_gathered()
            self._gather_until = time.monotonic() + _GATHER_SECONDS
            self._send_records()
            self._gather_until = 0.0
            self._link.send_gathered()

    def _send_records(self) -> None:
        try:
            self._debugger.after_replies()
        except Exception as error:
            log_or_exit(error)

    def _emit(self, event: Fields, buffers: Sequence[Buffer] = ()) -> None:
        send = self._link.gather if time.monotonic() < self._gather_until else self._link.send
        send({"event": event}, buffers)

    def _answer(self, question: Fields) -> None:
        try:
            result = self._control(question["op"], question)
            if "id" in question:
                self._link.send({"id": question["id"], "result": result})
        except Exception as error:
            log_or_exit(error)
            reply = failure(question.get("id"), as_gerund_error(error))
            if "id" in question:
                self._link.send(reply)

    def _control(self, op: str, fields: Fields) -> Fields:
        if op in ("ping", "abandon"):
            return {}
        if op == "cancel":
            if self._generator:
                self._generator.cancel(fields["job"])
            return {}
        if op == "release":
            self._inference.release(fields["session"], fields.get("kept"))
            return {}
        if op == "spell":
            language = self._language or BareTokens()
            return {"texts": [language.token_bytes(token) for token in fields["tokens"]]}
        if op != "describe":
            return self._debugger.control(op, fields)
        described = {"runtime": self._model.describe(), "kept_bytes": self._inference.kept_bytes}
        text = self._model.compiled.text
        described["has_chat_template"] = bool(text and text.chat_template)
        if self._generator:
            described["generation"] = self._generator.describe()
        if fields["plan"]:
            shapes = fields["shapes"] and {k: tuple(v) for k, v in fields["shapes"].items()}
            described["plan"] = self._model.describe_plan(shapes)
        return described


def _language_of(compiled: CompiledModel) -> "ModelLanguage | None":
    if not compiled.text:
        return None
    # Imported here, so that other models' workers start without a tokenizer or Jinja.
    from gerund_daemon.worker.text.language import ModelLanguage

    return ModelLanguage(compiled.text)


def _load(request: Fields) -> LoadedModel:
    options = _load_options(ModelOptions.from_wire(request["options"]), request["limits"])
    if (count := mpi_size()) > 1:
        # Counted before this rank is held to its share of the CPUs.
        options = replace(options, threads=options.threads or threads_per_rank(count))
        ranks.keep_to_own_cpus(ranks.own_rank(), count)
    try:
        return load_gem(request["path"], options)
    except OSError as error:
        # The stored copy's name means nothing to whoever uploaded the file.
        code = Code.RESOURCE_EXHAUSTED if error.errno == errno.ENOMEM else Code.INVALID_MODEL
        raise GerundError(code, f"cannot read the model's file: {error.strerror}") from None


def _load_options(options: ModelOptions, limits: Fields) -> LoadOptions:
    threads = options.threads
    if threads is None and len(os.sched_getaffinity(0)) > limits["max_threads"]:
        threads = max(1, limits["max_threads"] // parse_devices(options.device)[1])
    return LoadOptions(
        device=options.device,
        threads=threads,
        guard=options.guard,
        cut=options.cut,
        tf32=options.tf32,
        precision=options.precision,
        # A model may move or merge its axes so that no shape tells where a request ends.
        strassen=options.strassen and options.max_batch == 1,
        memory_limit=limits["max_arena_bytes"],
        memory_limit_name="max_arena_bytes",
    )
