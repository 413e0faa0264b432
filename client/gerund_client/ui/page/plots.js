// The heat map, the histogram and the statistics over steps, drawn by Plotly.

/** @import { Cells, Plotly, Span, Tensor } from "./parts.d.ts" */

import { cellsOf, scaleOf } from "./cells.js";
import { css, NOT_FINITE } from "./colours.js";
import { html, place } from "./dom.js";
import { shortened, visible } from "./wording.js";

// Tokens that fit along the foot and the side. Pointing at a cell names any other.
const MOST_ACROSS = 44, MOST_DOWN = 22;
// Cells that are large enough for their numbers.
const NUMBERS_ACROSS = 8, NUMBERS_DOWN = 12;
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };

/** It takes a second to load, so it waits for the first tensor. @returns {Promise<Plotly>} */
export function loadPlotly() {
  return new Promise((resolve, reject) => {
    const script = html("script", { src: "plotly.js" });
    script.addEventListener("load", () => resolve(Reflect.get(globalThis, "Plotly")));
    script.addEventListener("error", reject);
    document.head.append(script);
  });
}

/** @param {Cells} picture */
export function showsNumbers({ rows, columns }) {
  return rows.size <= NUMBERS_DOWN && columns.size <= NUMBERS_ACROSS;
}

/** @param {string} name */
function themed(name) {
  return getComputedStyle(document.body).getPropertyValue(`--${name}`);
}

/** @param {HTMLElement} plot @param {object} xaxis @param {object} yaxis */
function layout(plot, xaxis, yaxis) {
  const axis = {
    automargin: true,
    zeroline: false,
    gridcolor: themed("rule"),
    exponentformat: "e",
  };
  return {
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { l: 8, r: 8, t: 4, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: themed("faint"), size: 10, family: "system-ui, sans-serif" },
    showlegend: false,
    xaxis: { ...axis, showgrid: false, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
}

/** Plotly reads labels as markup. @param {string} text */
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("$", "&#36;");
}

/** @param {number} value */
function briefly(value) {
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e7) return String(value);
  return size < 0.01 || size >= 1e5 ? value.toExponential(1) : String(Number(value.toPrecision(4)));
}

/** @param {Span} span @param {number} cell */
function cellName({ start, block, tokens }, cell) {
  const token = tokens?.[cell], at = start + cell * block;
  return block > 1 ? `${at}:${at + block}` : token ? `${at} ${plain(visible(token))}` : String(at);
}

/** @param {Span} span @param {string[]} names Of the tensor's axes. @param {number} most Tokens. */
function mapAxis({ axis, start, size, tokens }, names, most) {
  const every = Math.ceil(size / (tokens ? most : 8));
  const places = Array.from({ length: Math.ceil(size / every) }, (_, n) => start + n * every);
  const label = (/** @type {number} */ at) => {
    const token = tokens?.[at - start];
    return token ? plain(shortened(visible(token), 14)) : String(at);
  };
  return {
    visible: axis !== null,
    showgrid: false,
    ticks: "",
    tickfont: { size: tokens && size > most / 2 ? 9 : 10 },
    showline: true,
    mirror: true,
    linecolor: themed("edge"),
    title: { text: axis === null ? "" : names[axis], standoff: 4 },
    ...(tokens || size <= 8) && { tickvals: places, ticktext: places.map(label) },
  };
}

/**
 * @param {Plotly} plotly @param {Cells} picture @param {string[]} names Of the tensor's axes.
 * @param {(ranges: Record<number, string>) => void} zoomed Gets new ranges by axis.
 */
export async function drawHeatMap(plotly, picture, names, zoomed) {
  const { rows, columns } = picture, cells = cellsOf(picture), plot = place("heat-map");
  const { ramp, low, high } = scaleOf(cells);
  const grid = (/** @type {(value: number) => unknown} */ shown) =>
    Array.from(
      { length: rows.count },
      (_, row) => Array.from(cells.subarray(row * columns.count, (row + 1) * columns.count), shown),
    );
  const namesOf = (/** @type {Span} */ span) =>
    Array.from({ length: span.count }, (_, cell) => cellName(span, cell));
  const acrossNames = namesOf(columns);
  const labels = (/** @type {(value: number) => string} */ label) =>
    showsNumbers(picture) && { text: grid(label), texttemplate: "%{text}", textfont: { size: 10 } };
  // A few rows would be tall stripes. Tokens along the foot need the room, though.
  plot.classList.toggle("low", rows.size <= 3 && !columns.tokens);
  const placed = {
    type: "heatmap",
    hoverongaps: false,
    customdata: namesOf(rows).map((row) => acrossNames.map((column) => `${row}, ${column}`)),
    x0: columns.start + (columns.block - 1) / 2,
    dx: columns.block,
    y0: rows.start + (rows.block - 1) / 2,
    dy: rows.block,
  };
  /** @type {object[]} */
  const traces = [{
    ...placed,
    z: grid((value) => Number.isFinite(value) ? value : null),
    ...labels((value) => Number.isFinite(value) ? briefly(value) : ""),
    showscale: cells.some((value) => Number.isFinite(value) && value !== cells[0]),
    zmin: low,
    zmax: high,
    colorscale: ramp.map((colour, number) => [number / (ramp.length - 1), css(colour)]),
    colorbar: { thickness: 8, outlinewidth: 0, xpad: 4, ypad: 0, exponentformat: "e" },
    hovertemplate: "%{customdata}<br>%{z:.5~g}<extra></extra>",
  }];
  if (!cells.every(Number.isFinite)) {
    traces.push({
      ...placed,
      z: grid((value) => Number.isFinite(value) ? null : 1),
      ...labels((value) => Number.isFinite(value) ? "" : String(value).replace("inity", "")),
      hovertext: grid(String),
      colorscale: [[0, css(NOT_FINITE)], [1, css(NOT_FINITE)]],
      showscale: false,
      hovertemplate: "%{customdata}<br>%{hovertext}<extra></extra>",
    });
  }
  const extent = (/** @type {Span} */ { start, size }) => [start - 0.5, start + size - 0.5];
  const across = {
    ...mapAxis(columns, names, MOST_ACROSS),
    range: extent(columns),
    tickangle: columns.tokens ? -90 : 0,
  };
  const down = { ...mapAxis(rows, names, MOST_DOWN), range: extent(rows).reverse() };
  const drawn = await plotly.react(plot, traces, layout(plot, across, down), CONFIG);
  drawn.removeAllListeners("plotly_relayout");
  drawn.on("plotly_relayout", (changes) => {
    /** @type {Record<number, string>} */
    const ranges = {};
    for (const [side, { axis }] of Object.entries({ xaxis: columns, yaxis: rows })) {
      const ends = [0, 1].map((end) =>
        Math.max(0, Math.round(Number(changes[`${side}.range[${end}]`])))
      );
      if (axis !== null && ends.every(Number.isFinite)) {
        ranges[axis] = `${Math.min(...ends)}:${Math.max(...ends) + 1}`;
      }
    }
    if (Object.keys(ranges).length) zoomed(ranges);
  });
}

/** @param {Plotly} plotly @param {Tensor} tensor @param {(step: string) => void} picked */
export async function drawSeries(plotly, { series, step }, picked) {
  const plot = place("series");
  const traces = /** @type {const} */ (["max", "mean", "min"]).map((name) => ({
    x: series.map((_, number) => number + 1 - series.length),
    y: series.map((point) => Number(point[name])),
    customdata: series.map((point) => point.step),
    mode: series.length > 30 ? "lines" : "lines+markers",
    line: { width: 1.5, color: themed(name === "mean" ? "faint" : "link") },
    marker: { size: 4 },
    hovertemplate: `${name} %{y:.5~g}<extra></extra>`,
  }));
  const at = series.findIndex((point) => point.step === step) + 1 - series.length;
  const marker = {
    type: "line",
    x0: at,
    x1: at,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: themed("ink"), width: 1, dash: "dot" },
  };
  const axes = layout(plot, { fixedrange: true, showticklabels: false }, {
    fixedrange: true,
    nticks: 5,
  });
  const drawn = await plotly.react(
    plot,
    traces,
    { ...axes, shapes: series.length ? [marker] : [] },
    CONFIG,
  );
  drawn.removeAllListeners("plotly_click");
  drawn.on("plotly_click", ({ points }) => picked(points[0].customdata));
}

/** Counts are on a logarithmic scale, where a thin tail shows. @param {Plotly} plotly @param {Tensor} tensor */
export async function drawHistogram(plotly, { histogram }) {
  const plot = place("histogram"), [low, high, counts] = histogram ?? [0, 0, []];
  const width = (Number(high) - Number(low)) / counts.length;
  const bars = {
    type: "bar",
    x: counts.map((_, bin) => Number(low) + (bin + 0.5) * width),
    y: counts,
    marker: { color: themed("link"), line: { width: 0 } },
    hovertemplate: "%{y:,} near %{x:.3~g}<extra></extra>",
  };
  const top = Math.log10(Math.max(10, ...counts)) + 0.1;
  const down = { fixedrange: true, type: "log", range: [-0.3, top], dtick: Math.ceil(top / 4) };
  const axes = layout(plot, { fixedrange: true, nticks: 5 }, down);
  await plotly.react(plot, [bars], { ...axes, bargap: 0 }, CONFIG);
}
