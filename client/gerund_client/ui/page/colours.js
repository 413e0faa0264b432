// Scales of colour. Each also runs from dark to light, or from blue to orange, for the colour-blind.

/** @typedef {number[][]} Ramp Colours at even distances, as red, green and blue. */

/** @type {Ramp} */
const RISING = [[24, 22, 68], [42, 76, 138], [36, 136, 148], [112, 196, 124], [240, 216, 70]];
/** @type {Ramp} */
const SIGNED = [[110, 190, 255], [44, 104, 184], [22, 24, 34], [176, 92, 24], [255, 176, 64]];
// Lighter than both of those, and yet not the white of an empty plot.
export const NOT_FINITE = [255, 214, 240];
/** @type {Ramp} */
const ON_WHITE = [[244, 249, 236], [190, 228, 206], [104, 190, 204], [44, 118, 182], [24, 50, 118]];
/** @type {Ramp} */
const ON_BLACK = [[34, 42, 66], [38, 76, 122], [40, 122, 150], [104, 186, 166], [222, 240, 178]];

export const DARK = matchMedia("(prefers-color-scheme: dark)");

/** Small values fade into the page. */
export function boxRamp() {
  return DARK.matches ? ON_BLACK : ON_WHITE;
}

/**
 * For values in this range. With both signs, it is symmetric about 0.
 * @param {number} low @param {number} high
 */
export function valueScale(low, high) {
  if (low >= 0 || high <= 0) return { ramp: RISING, low, high: high > low ? high : low + 1 };
  const most = Math.max(-low, high);
  return { ramp: SIGNED, low: -most, high: most };
}

/** @param {Ramp} ramp @param {number} place From 0 to 1. */
export function colourAt(ramp, place) {
  const scaled = Math.min(Math.max(place, 0), 1) * (ramp.length - 1);
  const below = Math.min(Math.floor(scaled), ramp.length - 2);
  return ramp[below].map((part, n) =>
    Math.round(part + (ramp[below + 1][n] - part) * (scaled - below))
  );
}

/** @param {number[]} colour */
export function css(colour) {
  return `rgb(${colour.join(",")})`;
}

/** Black or white, whichever reads better on it. @param {number[]} colour */
export function inkOn([red, green, blue]) {
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue > 125 ? "#0b0e14" : "#fff";
}
