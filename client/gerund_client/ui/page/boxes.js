// A level's boxes and edges as shapes.

/** @import { Box, Edge, Shade } from "./parts.d.ts" */

import { boxRamp, colourAt, css, inkOn } from "./colours.js";
import { svg } from "./dom.js";
import { elsewhere } from "./view.js";
import { shortened } from "./wording.js";

const WIDTH = 184, HEIGHT = 42;
// Between the middles of neighbours.
const ACROSS = 202, DOWN = 62;

/** @param {{x: number, y: number}} box */
export function areaOf({ x, y }) {
  return { x: x * ACROSS, y: y * DOWN, width: WIDTH, height: HEIGHT };
}

/**
 * @param {Box} box
 * @param {{shade?: Shade, flag?: string, mark: string, hasTabStop: boolean}} state
 */
export function boxShape(box, { shade, flag, mark, hasTabStop }) {
  const { x, y } = areaOf(box);
  const figure = shade?.text ?? "";
  const colour = typeof shade?.place === "number" && colourAt(boxRamp(), shade.place);
  const frame = { width: WIDTH, height: HEIGHT, rx: box.kind === "input" ? 16 : 5 };
  return svg(
    "a",
    {
      href: elsewhere(box.to),
      class: `box ${box.kind} ${mark} ${shade?.place === null ? "alarm" : ""}`,
      style: colour && `--fill:${css(colour)};--on-fill:${inkOn(colour)}`,
      transform: `translate(${x} ${y})`,
      tabindex: hasTabStop ? 0 : -1,
      "data-name": box.name,
    },
    svg("title", {}, box.name),
    svg("rect", {
      class: "halo",
      x: -4,
      y: -4,
      width: WIDTH + 8,
      height: HEIGHT + 8,
      rx: frame.rx + 3,
    }),
    box.kind === "fold" && svg("rect", { ...frame, x: 4, y: 4 }),
    svg("rect", frame),
    svg("text", { class: "title", x: 10, y: 17 }, titleOf(box)),
    svg(
      "text",
      { class: "detail", x: 10, y: 33 },
      shortened(box.detail, 26 - Math.ceil(figure.length * 1.35)),
    ),
    svg("text", { class: "figure", x: WIDTH - 10, y: 33 }, figure),
    box.kind === "fold" && svg("path", { class: "chevron", d: `M${WIDTH - 15} 8l5 5l-5 5` }),
    flag && svg(
      "g",
      { class: "flag", transform: `translate(${WIDTH - 54} -9)` },
      svg("rect", { width: 58, height: 15, rx: 7 }),
      svg("text", { x: 29, y: 11 }, flag),
    ),
  );
}

/** A type is known by its start, and a name by its end. @param {Box} box */
function titleOf({ title, kind, to }) {
  if (to.fold !== undefined || kind === "input") return shortened(title, 19);
  return title.length > 21 ? `${title.slice(0, 20)}…` : title;
}

/** An edge with no route swings round the side. @param {Edge} edge @param {Box[]} boxes @param {boolean} isLit */
export function edgeShape(edge, boxes, isLit) {
  const from = areaOf(boxes[edge.from]), to = areaOf(boxes[edge.to]);
  if (!edge.bends) {
    const start = from.x + WIDTH, end = to.x + WIDTH, side = Math.max(start, end) + 70;
    const top = from.y + HEIGHT / 2, bottom = to.y + HEIGHT / 2;
    const d = `M${start} ${top}C${side} ${top} ${side} ${bottom} ${end + 5} ${bottom}`;
    return svg("path", { class: `edge unrouted ${isLit ? "lit" : ""}`, d });
  }
  const stops = [...edge.bends.map(([x, y]) => areaOf({ x, y })), to];
  // Edges meet a box on the side that they come from, so that their arrows stay apart.
  const lean = (/** @type {number} */ distance) => Math.min(Math.max(distance / 3, -70), 70);
  let x = from.x + WIDTH / 2 + lean(stops[0].x - from.x), y = from.y + HEIGHT;
  let d = `M${x} ${y}`;
  for (const stop of stops) {
    const next = stop.x + WIDTH / 2 + (stop === to ? lean(x - to.x - WIDTH / 2) : 0);
    const bottom = stop === to ? stop.y - 5 : stop.y, middle = (y + bottom) / 2;
    d += `C${x} ${middle} ${next} ${middle} ${next} ${bottom}`;
    [x, y] = [next, stop === to ? stop.y : stop.y + HEIGHT];
    d += `V${y}`;
  }
  return svg("path", { class: `edge ${isLit ? "lit" : ""}`, d });
}
