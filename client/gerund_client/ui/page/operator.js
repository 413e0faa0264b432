// The picked operator: where it came from, how it runs, and what it reads and writes.

/** @import { Draw, Link, Operand, Operator } from "./parts.d.ts" */

import { fill, html, place, table } from "./dom.js";
import { changed, elsewhere } from "./view.js";

const KEYS = [
  ["Arrows, Enter", "Move, and open"],
  ["Esc", "Go back out"],
  ["/", "Search"],
  ["+  -  0", "Zoom in, out and to fit; or Ctrl and the wheel"],
  ["p", "Pause, and go on"],
  [",  .", "The step before, and after"],
];

/** @type {Draw} */
export function drawOperator({ operator, report, level }) {
  place("panel").classList.toggle("idle", !operator && !report);
  if (!operator) {
    fill(place("wiring"));
    return fill(place("operator"), !report && welcome());
  }
  const close = elsewhere({ fold: level?.fold ?? "" });
  const facts = [
    ["Module", operator.module],
    ["Source", operator.source],
    ["Fused with", links(operator.fused)],
  ].filter(([, value]) => value.length);
  fill(
    place("operator"),
    html("a", { href: close, class: "close", "aria-label": "Close", title: "Close (Esc)" }, "×"),
    html("h2", {}, operator.type, " ", html("small", {}, operator.name)),
    html("dl", {}, facts.map(([label, value]) => [html("dt", {}, label), html("dd", {}, value)])),
    errors(operator),
  );
  fill(
    place("wiring"),
    !report &&
      [
        ...operands("Inputs", "from", operator.inputs),
        ...operands("Outputs", "to", operator.outputs),
      ],
    !report && operator.runs && html("p", { class: "faint" }, `It runs ${operator.runs}.`),
  );
}

function welcome() {
  return [
    html("p", {}, "Open a module, and pick an operator to see its tensor."),
    html(
      "dl",
      {},
      KEYS.map(([key, does]) => [html("dt", {}, html("kbd", {}, key)), html("dd", {}, does)]),
    ),
  ];
}

/** @param {Link[]} operators */
function links(operators) {
  return operators.flatMap(({ op, type }, number) => [
    number ? ", " : "",
    html("a", { href: elsewhere({ op }), title: op }, type),
  ]);
}

/** @param {Operator} operator */
function errors({ errors }) {
  const rows = errors.map((cells) => cells.slice(3, 8));
  return rows.length > 0 && [
    table([">Cosine", ">Relative L2", ">Own", ">Inherited", ">Largest error"], rows),
    html("p", { class: "alarming" }, errors.map((cells) => cells[8]).join(" ")),
  ];
}

/** @param {string} title @param {string} direction @param {Operand[]} tensors */
function operands(title, direction, tensors) {
  const items = tensors.map(({ name, type, kind, links: neighbours }) => {
    const canBePicked = kind === "stored" || kind === "hidden";
    return html(
      "li",
      {},
      canBePicked ? html("a", { href: changed({ tensor: name, slice: "" }) }, name) : name,
      html(
        "small",
        {},
        type,
        kind === "weight" && ", a constant",
        neighbours.length > 0 && [` ${direction} `, ...links(neighbours)],
      ),
    );
  });
  return items.length ? [html("h3", {}, title), html("ul", {}, items)] : [];
}
