"""A comparison as one HTML page that needs no script and no other file."""

import html
import math
from collections.abc import Callable, Iterator

from gerund_client.cli.debug.comparing import Comparison
from gerund_client.cli.debug.differences import Difference
from gerund_client.cli.text import printable

_WIDTH, _HEIGHT = 1100, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 1084, 28, 296
# The plot's widest range, in powers of ten. Exact matches lie on a row of their own below it.
_LOWEST, _HIGHEST = -10, 4

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2330; --faint: #667085; --rule: #e2e6ec;
  --paper: #fff; --good: #2563b8; --bad: #c9372c; --wash: #fdeeec }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --faint: #98a2b3; --rule: #2c333f;
  --paper: #14171d; --good: #6ea8fe; --bad: #ff7b6e; --wash: #38201e } }
body { max-width: 1100px; margin: 2rem auto; padding: 0 1rem; background: var(--paper);
  color: var(--ink); font: 15px/1.45 system-ui, sans-serif }
h1 { font-size: 1.1rem; margin: 0 0 .3rem } h1, p, td:nth-child(2) { overflow-wrap: anywhere }
p { margin: .2rem 0; color: var(--faint) } a { color: inherit; text-decoration: none }
svg { width: 100%; margin: 1rem 0 } text { fill: var(--faint); font-size: 12px }
.grid { stroke: var(--rule) } .limit { stroke: var(--bad); stroke-dasharray: 5 4 }
circle { fill: var(--good) } circle.bad, text.bad { fill: var(--bad) }
circle:hover { stroke: var(--ink); stroke-width: 3 }
circle.first { fill: none; stroke: var(--bad); stroke-width: 2; pointer-events: none }
table { width: 100%; border-collapse: collapse; font-size: 13px;
  font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: var(--paper) }
th, td { padding: .25rem .6rem; border-bottom: 1px solid var(--rule); text-align: left }
:is(th, td):nth-child(n+5), :is(th, td):first-child { text-align: right }
:is(th, td):nth-child(n+4) { white-space: nowrap }
tr { scroll-margin-top: 30vh } tr.bad { background: var(--wash) } small { color: var(--bad) }
td a { color: var(--good) } tr:target { outline: 2px solid var(--good) }
"""
_HEADERS = (
    "#", "Tensor", "Operator", "Shape", "Cosine", "Relative L2", "Own", "Inherited",
    "Largest error",
)  # fmt: skip


def render(comparison: Comparison, link: Callable[[Difference], str] | None = None) -> str:
    """`link` gives the address of a tensor in a page that this one is framed by."""
    sides = _text(f"{comparison.title} against {comparison.reference}")
    verdict = _text(comparison.verdict)
    if comparison.first:
        verdict = f'<a href="#t{comparison.tensors.index(comparison.first)}">{verdict}</a>'
    headers = "".join(f"<th>{header}</th>" for header in _HEADERS)
    rows = "\n".join(_row(n, tensor, link) for n, tensor in enumerate(comparison.tensors))
    plot = "\n".join(_plot(comparison))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{sides}</title>
<style>{_STYLE}</style>
<h1>{verdict}</h1>
<p>{sides}</p>
<p>{_text(comparison.extent)}. A star marks values that were recomputed, not stored.</p>
<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Relative L2 error along the graph">
{plot}
</svg>
<table>
<thead><tr>{headers}</tr></thead>
<tbody>
{rows}
</tbody>
</table>
</html>
"""


def _text(value: object) -> str:
    return html.escape(printable(value))


def _row(number: int, tensor: Difference, link: Callable[[Difference], str] | None) -> str:
    name, *others = map(_text, tensor.cells())
    if link:
        name = f'<a href="{_text(link(tensor))}" target="_top">{name}</a>'
    if tensor.module or tensor.source:
        name += f"<p>{_text(tensor.module)} {_text(tensor.source)}</p>"
    if tensor.remark:
        name += f"<br><small>{_text(tensor.remark)}</small>"
    cells = "".join(f"<td>{cell}</td>" for cell in (number, name, *others))
    style = ' class="bad"' if tensor.diverges else ""
    return f'<tr id="t{number}" title="{_text(tensor.op_name)}"{style}>{cells}</tr>'


def _plot(comparison: Comparison) -> Iterator[str]:
    tensors = comparison.tensors
    errors = [comparison.tolerance, *(t.relative_l2 for t in tensors)]
    powers = [math.log10(error) for error in errors if 0 < error < math.inf]
    top = min(_HIGHEST, max(0, math.ceil(max(powers))))
    floor = max(_LOWEST, min(-2, math.floor(min(powers))))

    def x(number: int) -> float:
        return round(_LEFT + (number + 0.5) / len(tensors) * (_RIGHT - _LEFT), 1)

    def y(error: float) -> float:
        power = min(max(math.log10(error), floor), top) if error else floor - 1
        return round(_TOP + (top - power) / (top - floor + 1) * (_BOTTOM - _TOP), 1)

    def rule(style: str, at: float) -> str:
        return f'<line class="{style}" x1="{_LEFT}" x2="{_RIGHT}" y1="{at}" y2="{at}"/>'

    def words(left: float, at: float, anchor: str, text: str, style: str = "") -> str:
        return f'<text class="{style}" x="{left}" y="{at}" text-anchor="{anchor}">{text}</text>'

    yield words(0, 12, "start", "Relative L2 error")
    for error, label in [(0.0, "equal"), *((10.0**p, f"1e{p}") for p in range(floor, top + 1))]:
        yield rule("grid", y(error)) + words(_LEFT - 8, y(error) + 4, "end", label)
    for number in range(0, len(tensors), _tick_spacing(len(tensors))):
        yield words(x(number), _BOTTOM + 20, "middle", str(number))
    yield words((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle", "Tensors in the order of the graph")
    yield rule("limit", y(comparison.tolerance))
    yield words(_RIGHT, 12, "end", "dashed: the tolerance; ringed: the first to diverge", "bad")
    first = comparison.first
    for number, tensor in enumerate(tensors):
        place = f'cx="{x(number)}" cy="{y(math.inf if tensor.problem else tensor.relative_l2)}"'
        note = _text(f"{tensor.op_name}: {tensor.problem or format(tensor.relative_l2, '.3g')}")
        dot = f'<circle class="{"bad" * tensor.diverges}" {place} r="3"><title>{note}</title>'
        yield f'<a href="#t{number}">{dot}</circle></a>'
        if tensor is first:
            yield f'<circle class="first" {place} r="9"/>'


def _tick_spacing(count: int) -> int:
    spacings = (step * 10**power for power in range(12) for step in (1, 2, 5))
    return int(next(spacing for spacing in spacings if count / spacing <= 12))
