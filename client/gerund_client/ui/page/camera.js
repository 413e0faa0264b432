// Pans and zooms the graph.

import { find, onKeys, place } from "./dom.js";

/** @typedef {{x: number, y: number, width: number, height: number}} Area */

const MARGIN = 20;
const ZOOM = 1.25;
// A level opens no smaller than this, at which its words can still be read.
const LEGIBLE = 0.8;
// Up to this many pixels, a drag is a click.
const SLACK = 4;

export function mountCamera() {
  const frame = find("graph", SVGSVGElement), scene = find("scene", SVGGElement);
  let x = 0, y = 0, scale = 1, dragged = 0;
  let whole = { width: 1, height: 1 }, frameWidth = 0;

  /** Some of the level always stays in sight. */
  function show() {
    x = Math.min(Math.max(x, 60 - whole.width * scale), frame.clientWidth - 60);
    y = Math.min(Math.max(y, 60 - whole.height * scale), frame.clientHeight - 60);
    scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }

  /** @param {number} factor */
  function zoom(factor, aboutX = frame.clientWidth / 2, aboutY = frame.clientHeight / 2) {
    const next = Math.min(Math.max(scale * factor, 0.05), 3);
    x = aboutX - (aboutX - x) * next / scale;
    y = aboutY - (aboutY - y) * next / scale;
    scale = next;
    show();
  }

  function fit(least = 0) {
    const width = frame.clientWidth - 2 * MARGIN, height = frame.clientHeight - 2 * MARGIN;
    scale = Math.max(least, Math.min(1, width / whole.width, height / whole.height));
    x = MARGIN + (width - whole.width * scale) / 2;
    y = MARGIN + Math.max(0, height - whole.height * scale) / 2;
    show();
  }

  /** When the panel or the window has changed the frame's width. */
  function keepMiddle() {
    if (!frame.clientWidth) return;
    x += (frame.clientWidth - frameWidth) / 2;
    frameWidth = frame.clientWidth;
    show();
  }

  /** Moves only if some of the area is out of sight. @param {Area} area */
  function reveal(area) {
    keepMiddle();
    const left = x + area.x * scale, width = area.width * scale;
    const top = y + area.y * scale, height = area.height * scale;
    if (left < 0 || left + width > frame.clientWidth) x += (frame.clientWidth - width) / 2 - left;
    if (top < 0 || top + height > frame.clientHeight) y += (frame.clientHeight - height) / 2 - top;
    show();
  }

  addEventListener("resize", keepMiddle);
  frame.addEventListener("wheel", (event) => {
    event.preventDefault();
    const { left, top } = frame.getBoundingClientRect();
    if (event.ctrlKey || event.metaKey) {
      const steps = Math.min(Math.max(-event.deltaY / 40, -1), 1);
      return zoom(ZOOM ** steps, event.clientX - left, event.clientY - top);
    }
    x -= event.deltaX;
    y -= event.deltaY;
    show();
  }, { passive: false });
  frame.addEventListener("pointerdown", () => dragged = 0);
  frame.addEventListener("dragstart", (event) => event.preventDefault());
  frame.addEventListener("pointermove", ({ buttons, movementX, movementY, pointerId }) => {
    if (buttons !== 1) return;
    dragged += Math.abs(movementX) + Math.abs(movementY);
    if (dragged <= SLACK) return;
    // The click that ends the drag then goes to the frame, and not to a box.
    frame.setPointerCapture(pointerId);
    x += movementX;
    y += movementY;
    show();
  });

  const actions = { in: () => zoom(ZOOM), out: () => zoom(1 / ZOOM), fit: () => fit() };
  for (const [name, action] of Object.entries(actions)) place(`zoom-${name}`).onclick = action;
  onKeys({ "+": actions.in, "=": actions.in, "-": actions.out, "0": actions.fit });

  /** @param {number} width @param {number} height */
  function open(width, height) {
    whole = { width, height };
    frameWidth = frame.clientWidth;
    fit(LEGIBLE);
  }

  return { open, reveal };
}
