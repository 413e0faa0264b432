// One level of the graph, and the keys that move through it.

/** @import { Box, Draw, Level, Parts } from "./parts.d.ts" */

import { areaOf, boxShape, edgeShape } from "./boxes.js";
import { mountCamera } from "./camera.js";
import { fill, find, onKeys } from "./dom.js";
import { elsewhere } from "./view.js";

/** @returns {Draw} */
export function mountGraph() {
  const scene = find("scene", SVGGElement), camera = mountCamera();
  /** @type {Parts} */
  let parts = {};
  /** @type {Level | undefined} */
  let level;
  // The boxes of the picked operator and of the keyboard, or -1.
  let picked = -1, cursor = -1;

  function paint() {
    if (!level) return;
    const { boxes, edges } = level, task = boxes[picked]?.task;
    const markOf = (/** @type {number} */ number) =>
      number === picked ? "picked" : task && boxes[number].task === task ? "fused" : "";
    fill(
      scene,
      edges.map((edge) => edgeShape(edge, boxes, [edge.from, edge.to].includes(cursor))),
      boxes.map((box, number) =>
        boxShape(box, {
          shade: parts.colours?.shades[number],
          flag: parts.flags?.[number],
          mark: markOf(number),
          hasTabStop: number === Math.max(cursor, 0),
        })
      ),
    );
  }

  function focusCursor() {
    const shape = scene.querySelectorAll(".box")[cursor];
    if (shape instanceof SVGElement) shape.focus({ preventScroll: true });
  }

  /** @param {number} across @param {number} down */
  function move(across, down) {
    if (!level?.boxes.length) return;
    cursor = cursor < 0 ? topmost(level.boxes) : neighbour(level.boxes, cursor, across, down);
    paint();
    focusCursor();
    camera.reveal(areaOf(level.boxes[cursor]));
  }

  function leave() {
    const fold = picked >= 0 ? level?.fold : level?.trail.at(-2)?.fold;
    location.assign(elsewhere({ fold: fold ?? "" }));
  }

  onKeys({
    ArrowUp: () => move(0, -1),
    ArrowDown: () => move(0, 1),
    ArrowLeft: () => move(-1, 0),
    ArrowRight: () => move(1, 0),
    Escape: leave,
    Backspace: leave,
  });

  return (given) => {
    parts = given;
    if (!parts.level) return;
    const before = level, { boxes } = level = parts.level;
    const own = (/** @type {(box: Box) => boolean} */ test) =>
      boxes.findIndex((box) => box.kind !== "outside" && test(box));
    const op = parts.operator?.op, wasPicked = picked;
    picked = op === undefined ? -1 : own((box) => box.to.op === op);
    if (level !== before) {
      const areas = boxes.map(areaOf);
      camera.open(
        Math.max(1, ...areas.map(({ x, width }) => x + width)),
        Math.max(1, ...areas.map(({ y, height }) => y + height)),
      );
      // On the way out, the keyboard is at the fold that it came from.
      cursor = own((box) => !!before?.trail.some(({ fold }) => fold === box.to.fold));
    }
    const hasMoved = level !== before || picked !== wasPicked;
    if (hasMoved && picked >= 0) cursor = picked;
    const hadFocus = scene.contains(document.activeElement);
    paint();
    if (!hasMoved || !boxes.length) return;
    if (hadFocus && cursor < 0) cursor = topmost(boxes);
    camera.reveal(areaOf(boxes[cursor < 0 ? topmost(boxes) : cursor]));
    if (hadFocus) focusCursor();
  };
}

/** @param {Box[]} boxes */
function topmost(boxes) {
  const height = (/** @type {Box} */ box) => box.kind === "outside" ? Infinity : box.y;
  return boxes.reduce((best, box, number) => height(box) < height(boxes[best]) ? number : best, 0);
}

/**
 * The nearest box in a direction, or else the same one.
 * @param {Box[]} boxes @param {number} start @param {number} across @param {number} down
 */
function neighbour(boxes, start, across, down) {
  const distances = boxes.map((box) => {
    const x = box.x - boxes[start].x, y = box.y - boxes[start].y;
    const ahead = x * across + y * down, aside = Math.abs(x * down + y * across);
    return ahead > 0.4 ? ahead + 1.5 * aside : Infinity;
  });
  const least = Math.min(...distances);
  return least < Infinity ? distances.indexOf(least) : start;
}
