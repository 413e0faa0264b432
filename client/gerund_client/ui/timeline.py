"""Where a page is among the recent steps."""

from collections.abc import Sequence

from gerund.wire.codec import Fields
from gerund_client.ui.history import Step
from gerund_client.ui.sending import Answer
from gerund_client.ui.spelling import Speller
from gerund_client.ui.view import TOKEN, View


def paused_step(view: View, steps: Sequence[Step], answer: Answer | None) -> Step | None:
    if not view.is_on_own_request:
        return next((step for step in steps if step.id == view.step), None)
    number = view.step.removeprefix(TOKEN)[:9]
    return answer.step(steps, int(number) if number.isdecimal() else None) if answer else None


async def describe_timeline(
    view: View, steps: Sequence[Step], paused: Step | None, speller: Speller
) -> Fields:
    step = paused if view.step else steps[-1] if steps else None
    if step is None:
        return {"count": len(steps), "step": None}
    place, envelope = steps.index(step) if step in steps else -1, step.envelope
    return {
        "count": len(steps),
        "step": {
            "id": step.id,
            "number": place + 1,
            "earlier": steps[place - 1].id if place > 0 else None,
            "later": steps[place + 1].id if place + 1 < len(steps) else None,
            "time": envelope.time,
            "request": ", ".join(envelope.request_ids),
            "position": envelope.position,
            "tokens": len(envelope.tokens),
            "last_token": "".join(await speller.spell(step.model, envelope.tokens[-1:])),
        },
    }
