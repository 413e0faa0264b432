"""Records in words."""

from collections.abc import Sequence

from gerund.wire.records import Record
from gerund_client.cli.text import counted, number_text, shape_text

STATS_HEADERS = (">MIN", ">MAX", ">MEAN", ">L2", ">NAN", ">INF")

_BARS = "▁▂▃▄▅▆▇█"


def label(record: Record) -> str:
    return record.tensor_name + "".join(f"[{number}]" for number in record.iteration)


def operator_text(record: Record) -> str:
    """The type, and which of its tensors this is unless it is the first output."""
    if (record.io, record.index) == ("output", 0) or record.op_name == record.tensor_name:
        return record.op_type
    return f"{record.op_type} {record.io} {record.index}"


def provenance_text(module: str, source: str) -> str:
    """What follows an operator's name, if anything is known."""
    return f" in {module}" * bool(module) + f" at {source}" * bool(source)


def type_text(record: Record) -> str:
    return f"{record.dtype}{shape_text(record.shape)}"


def stats_cells(record: Record) -> list[str]:
    if not (stats := record.stats):
        return ["-"] * len(STATS_HEADERS)
    numbers = map(number_text, (stats.min, stats.max, stats.mean, stats.l2))
    return [*numbers, f"{stats.nan_count:,}", f"{stats.inf_count:,}"]


def sparkline(counts: Sequence[int]) -> str:
    """Heights go by the square root, so that a thin tail still shows."""
    most = max(counts) or 1
    return "".join(_BARS[round((count / most) ** 0.5 * 7)] if count else " " for count in counts)


def line(record: Record) -> str:
    """A tensor, overflow or gap record on one line."""
    if record.kind == "gap":
        return f"step {record.step}  gap: {gap_text(record)}"
    requests = ", ".join(record.request_ids)
    if record.kind == "overflow":
        place = provenance_text(record.module, record.source)
        return f"step {record.step}  overflow in request {requests}{place}: {record.message}"
    pairs = zip(STATS_HEADERS, stats_cells(record), strict=True)
    stats = " ".join(f"{header[1:].lower()}={cell}" for header, cell in pairs)
    if record.stats and record.stats.histogram:
        stats += f" |{sparkline(record.stats.histogram)}|"
    what = f"{label(record)}  {operator_text(record)}  {type_text(record)}"
    request = f"request {requests}" + f" at {record.position}" * bool(record.tokens)
    return f"step {record.step}  {request}  {what}  {stats}{'  recomputed' * record.recomputed}"


def gap_text(record: Record) -> str:
    parts = [record.message] if record.message else []
    if record.dropped or record.dropped_steps:
        parts.append(f"{counted(record.dropped, 'record')} lost (--lossless prevents this)")
    return "; ".join(parts)
