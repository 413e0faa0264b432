"""Tries a new model on recorded requests, before it takes any traffic."""

from collections.abc import AsyncIterable
from dataclasses import dataclass

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
from gerund_daemon.models.deployment import Deployment

# With these the new model refuses a request that the recorded one answered.
_REFUSALS = frozenset({Code.INVALID_ARGUMENT, Code.NOT_FOUND})


@dataclass(slots=True)
class Verification:
    # Each in the form of `gerund.wire.exchanges`.
    exchanges: AsyncIterable[Buffer]
    tolerance: float
    requests: int = 0
    # The largest so far.
    error: float = 0.0

    async def run(self, candidate: Deployment, serving: Deployment | None) -> None:
        """Raises `verification_failed` if any answer lies beyond the tolerance."""
        outcome = "the old model still serves" if serving else "nothing was loaded"
        failures = 0
        worst: tuple[Fields, Buffer] | None = None
        async for exchange in self.exchanges:
            self.requests += 1
            try:
                found = await candidate.ask("replay", {}, (exchange,))
            except GerundError as error:
                if error.code not in _REFUSALS:
                    raise
                raise _failed(
                    f"it refuses recorded request number {self.requests}: {error}; {outcome}"
                ) from None
            failures += found["error"] > self.tolerance
            if found["error"] > self.error:
                self.error, worst = found["error"], (found, exchange)
        if failures and worst:
            found, exchange = worst
            raise _failed(
                f"its answers to {failures:,} of {self.requests:,} recorded requests differ by "
                f"more than {self.tolerance:g}; {outcome}\n"
                f"The largest error is {self.error:.3g}, in the output {found['output']!r} of "
                f"request {', '.join(found['request_ids'])}\n"
                + await self._culprit(candidate, serving, exchange)
            )

    async def _culprit(
        self, candidate: Deployment, serving: Deployment | None, exchange: Buffer
    ) -> str:
        """A recording has only inputs and outputs, so the serving model supplies the rest."""
        if serving is None or serving.state != "ready":
            return "No old model is serving to show which operator diverges first"
        try:
            sketches = await serving.ask("sketch", {}, (exchange,))
            fields = sketches | {"tolerance": self.tolerance}
            found = await candidate.ask("locate", fields, (exchange,))
        except GerundError as error:
            return f"The operators of the two models could not be compared: {error}"
        if not found:
            return "No tensor differs from the serving model's of the same name"
        return (
            f"First to diverge: {found['op_type']} {found['op_name']!r} "
            f"(relative L2 about {found['error']:.2g})"
        )


def _failed(message: str) -> GerundError:
    return GerundError(Code.VERIFICATION_FAILED, message)
