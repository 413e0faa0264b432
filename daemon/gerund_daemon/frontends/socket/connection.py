"""One client's connection: the handshake, then many calls at once."""

import socket
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Decoder, Frame
from gerund.wire.generation import GenerationRequest
from gerund.wire.messages import PROTOCOL, check_protocol, failure, required
from gerund_daemon.frontends.socket.calls import Call, Operation
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.serving.channel import Channel
from gerund_daemon.serving.jobs import Job, Outcome, read_embedding, read_generation, read_job
from gerund_daemon.system.access import Peer
from gerund_daemon.system.logs import internal_error
from gerund_daemon.system.settings import over_limit

log = structlog.get_logger()


class Connection:
    def __init__(
        self,
        sock: socket.socket,
        peer: Peer,
        gateway: Gateway,
        operations: Mapping[str, Operation],
    ) -> None:
        manager = gateway.manager
        limits = manager.settings.limits
        decoder = Decoder(limits.max_header_bytes, limits.max_nesting, self._admit)
        self._channel = Channel(sock, manager.budget, decoder, limits.io_timeout)
        self._peer = peer
        self._session = gateway.new_session()
        self._gateway = gateway
        self._manager = manager
        self._operations = operations
        self._open: dict[int, Job | Call] = {}
        self._greeted = False
        self._workers_hold_state = False
        self._log_requests = manager.settings.log.level == "debug"
        self._requests = 0

    async def serve(self) -> None:
        """Until the client leaves or breaks the protocol. Its calls end with it."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._channel.write_backlog)
                await self._read(nursery)
                self._cancel_open()
                nursery.cancel_scope.cancel()
        finally:
            self._channel.close()
            self._cancel_open()
            if self._workers_hold_state:
                self._manager.end_session(self._session)

    def _cancel_open(self) -> None:
        for call in list(self._open.values()):
            call.cancel()

    async def _read(self, nursery: trio.Nursery) -> None:
        limits = self._manager.settings.limits
        try:
            with trio.move_on_after(limits.io_timeout):
                while not self._greeted:
                    await self._read_some(nursery)
            if not self._greeted:
                raise GerundError(Code.DEADLINE_EXCEEDED, "no hello came within io_timeout")
            while True:
                await self._read_some(nursery)
                if self._channel.unsent_frames > limits.max_calls_per_connection:
                    await self._channel.flushed()
        except OSError:
            return
        except GerundError as error:
            log.info("connection_refused", pid=self._peer.pid, code=error.code, reason=error)
            self._channel.send(failure(None, error))
        except Exception as error:
            self._channel.send(failure(None, internal_error(error)))

    async def _read_some(self, nursery: trio.Nursery) -> None:
        for frame in await self._channel.receive():
            call_id, op = frame.header.get("id"), frame.header.get("op")
            if type(call_id) is not int or type(op) is not str:
                raise GerundError(Code.PROTOCOL_ERROR, "a request needs an integer id and an op")
            if not self._greeted:
                self._greet(call_id, op, frame)
            elif op in ("cancel", "chunk"):
                self._continue(call_id, op, frame)
            elif call_id in self._open:
                raise GerundError(Code.PROTOCOL_ERROR, f"the id {call_id} is still in use")
            else:
                try:
                    self._start(call_id, op, frame, nursery)
                except GerundError as error:
                    self._channel.send(failure(call_id, error))

    def _admit(self, size: int) -> None:
        settings = self._manager.settings
        settings.access.check(self._peer, "infer", admin=False)
        if size > settings.limits.max_frame_bytes:
            raise over_limit("the request's bytes number", size, settings.limits, "max_frame_bytes")
        self._manager.budget.check(size)

    def _greet(self, call_id: int, op: str, frame: Frame) -> None:
        if op != "hello":
            raise GerundError(Code.PROTOCOL_ERROR, "a connection must open with 'hello'")
        version, limits = self._manager.version, self._manager.settings.limits
        check_protocol(frame.header, theirs="client", ours=f"daemon (Gerund {version})")
        self._greeted = True
        result = {"protocol": PROTOCOL, "version": version, "limits": asdict(limits)}
        self._channel.send({"id": call_id, "result": result})

    def _continue(self, call_id: int, op: str, frame: Frame) -> None:
        """A call that is not open has just ended, which the client cannot have known."""
        call = self._open.get(call_id)
        if call and op == "cancel":
            call.cancel()
        elif isinstance(call, Call) and frame.refusal:
            call.cancel(frame.refusal)
        elif isinstance(call, Call):
            call.chunk_arrived(frame.payload)

    def _start(self, call_id: int, op: str, frame: Frame, nursery: trio.Nursery) -> None:
        settings = self._manager.settings
        if frame.refusal:
            raise GerundError(frame.refusal.code, frame.refusal.message)
        if op in ("infer", "generate", "embed"):
            settings.access.check(self._peer, op, admin=False)
            self._check_room(settings.limits.max_calls_per_connection)
            self._submit(call_id, op, frame)
        elif operation := self._operations.get(op):
            settings.access.check(self._peer, op, admin=operation.admin)
            # Twice the room, so that inference cannot crowd out `status` and `unload`.
            self._check_room(2 * settings.limits.max_calls_per_connection)
            self._open[call_id] = call = Call(
                frame.header, self._peer, self._session, self._channel
            )
            nursery.start_soon(self._handle, call_id, operation, call)
        else:
            raise GerundError(
                Code.UNSUPPORTED, f"Gerund {self._manager.version} has no op {op[:200]!r}"
            )

    def _check_room(self, limit: int) -> None:
        if len(self._open) >= limit:
            raise GerundError(
                Code.OVERLOADED, "this connection is at max_calls_per_connection; try again"
            )

    def _submit(self, call_id: int, op: str, frame: Frame) -> None:
        name = required(frame.header, "model", str)
        self._requests += 1
        default_id, claim = f"{self._session:x}-{self._requests}", self._gateway.claim()
        reply = partial(self._reply, call_id)
        if op == "generate":
            job = read_generation(
                GenerationRequest.from_wire(frame.header),
                frame.header,
                session=self._session,
                default_id=default_id,
                claim=claim,
                reply=reply,
            )
        elif op == "embed":
            job = read_embedding(
                frame.header, frame.payload, default_id=default_id, claim=claim, reply=reply
            )
        else:
            job = read_job(
                frame.header,
                (frame.payload,),
                frame.files,
                session=self._session,
                default_id=default_id,
                limits=self._manager.settings.limits,
                claim=claim,
                reply=reply,
            )
        job.on_item = partial(self._send_item, call_id)
        if frame.files or "keep" in job.fields:
            self._workers_hold_state = True
        self._open[call_id] = job
        try:
            self._gateway.submit(name, job)
        except GerundError:
            del self._open[call_id]
            raise

    def _send_item(self, call_id: int, frame: Frame) -> None:
        if self._channel.unsent_frames:
            self._manager.budget.check(len(frame.payload) + 1)
        header = {"id": call_id, "item": frame.header["item"]}
        self._channel.send(header, (frame.payload,), more="more" in frame.header)

    def _reply(self, call_id: int, outcome: Outcome) -> None:
        del self._open[call_id]
        if isinstance(outcome, GerundError):
            self._channel.send(failure(call_id, outcome))
            return
        result, payload = outcome
        budget = self._manager.budget
        if self._channel.unsent_frames and budget.held + len(payload) > budget.limit:
            message = "unread replies have used up max_held_bytes; read them and try again"
            self._channel.send(failure(call_id, GerundError(Code.OVERLOADED, message)))
            return
        self._channel.send({"id": call_id, "result": result}, (payload,))
        if self._log_requests:
            times = {key: result[key] for key in ("queue_time", "compute_time")}
            log.debug("request_served", request_id=result["request_id"], **times)

    async def _handle(self, call_id: int, operation: Operation, call: Call) -> None:
        reply = None
        try:
            with call.scope:
                reply = {"id": call_id, "result": await operation.handler(call)}
        except GerundError as error:
            call.error = GerundError(error.code, error.message)
            if operation.admin:
                op, uid = call.fields["op"], self._peer.uid
                log.info("call_failed", op=op, uid=uid, code=error.code, reason=error)
        except Exception as error:
            call.error = internal_error(error)
        finally:
            del self._open[call_id]
        self._channel.send(reply or failure(call_id, call.error))
