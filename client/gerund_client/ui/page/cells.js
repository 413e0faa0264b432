// A slice's values, and small images of them.

/** @import { Cells } from "./parts.d.ts" */

import { colourAt, NOT_FINITE, valueScale } from "./colours.js";

/** @param {Cells} picture */
export function cellsOf({ cells }) {
  const text = atob(cells), bytes = new Uint8Array(text.length);
  // `Uint8Array.from` is far slower.
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Float64Array(bytes.buffer);
}

/** @param {Float64Array} cells */
export function scaleOf(cells) {
  const finite = cells.filter(Number.isFinite);
  if (!finite.length) return valueScale(0, 0);
  return valueScale(
    finite.reduce((a, b) => Math.min(a, b)),
    finite.reduce((a, b) => Math.max(a, b)),
  );
}

/** Each tile on a scale of its own. @param {Cells} picture @param {Iterable<HTMLCanvasElement>} canvases */
export function paintTiles(picture, canvases) {
  const all = cellsOf(picture), width = picture.columns.count, height = picture.rows.count;
  [...canvases].forEach((canvas, tile) => {
    const cells = all.subarray(tile * width * height, (tile + 1) * width * height);
    const { ramp, low, high } = scaleOf(cells), image = new ImageData(width, height);
    cells.forEach((value, cell) => {
      const colour = Number.isFinite(value)
        ? colourAt(ramp, (value - low) / (high - low))
        : NOT_FINITE;
      image.data.set([...colour, 255], 4 * cell);
    });
    canvas.getContext("2d")?.putImageData(image, 0, 0);
  });
}
