// The picked tensor: its statistics, and the slice of it that is drawn.

/** @import { Axis, Cells, Draw, Parts, Plotly, Tell, Tensor } from "./parts.d.ts" */

import { cellsOf, paintTiles } from "./cells.js";
import { DARK } from "./colours.js";
import { fill, find, html, onClick, place, table } from "./dom.js";
import { drawHeatMap, drawHistogram, drawSeries, loadPlotly, showsNumbers } from "./plots.js";
import { adjust, changed, currentView } from "./view.js";
import { clock, counted, STATS_HEADERS } from "./wording.js";

// A longer axis is sliced by typing.
const MOST_CHOICES = 128;
// Live values may be this far behind the latest step without a remark.
const LAG_SECONDS = 2;

/** @param {Tell} tell @returns {Draw} */
export function mountTensor(tell) {
  const slice = find("slice", HTMLInputElement);
  /** @type {Promise<Plotly> | undefined} */
  let plotly;
  /** @type {Tensor | null | undefined} */
  let shown;
  // The theme and the width that it was drawn for.
  let look = "";
  let isTyping = false;

  onClick(place("tensor"), "again", () => tell({ send: null }));
  place("slicer").onsubmit = (event) => {
    event.preventDefault();
    isTyping = false;
    adjust({ slice: slice.value });
  };
  slice.oninput = () => isTyping = true;
  slice.onblur = () => isTyping = false;
  place("axes").onchange = ({ target }) => {
    if (!(target instanceof HTMLSelectElement)) return;
    adjust({ slice: sliced(shown?.axes ?? [], { [Number(target.name)]: target.value }) });
  };

  /** @param {Tensor} tensor */
  async function plot(tensor) {
    const loaded = await (plotly ??= loadPlotly()), { picture, axes = [] } = tensor;
    if (tensor !== shown) return;
    if (picture?.kind === "map") {
      const names = axes.map(({ name }) => name);
      drawHeatMap(loaded, picture, names, (ranges) => {
        location.assign(changed({ slice: sliced(axes, ranges) }));
      });
    }
    drawSeries(loaded, tensor, (step) => adjust({ step }));
    drawHistogram(loaded, tensor);
  }

  return (parts) => {
    const tensor = parts.tensor?.seen;
    fill(place("tensor"), summary(parts));
    place("plots").hidden = !tensor;
    place("plots").classList.toggle("one-step", !!parts.report);
    place("values").hidden = !tensor?.picture;
    place("slicer").hidden = !tensor?.axes?.length;
    if (!isTyping) {
      slice.value = tensor?.problem ? parts.view?.slice ?? "" : sliced(tensor?.axes ?? [], {});
    }
    const wanted = `${DARK.matches} ${place("panel").clientWidth}`;
    if (tensor === shown && look === wanted) return;
    [shown, look] = [tensor, wanted];
    if (!tensor) return;
    drawValues(tensor);
    plot(tensor);
  };
}

/** @param {Axis[]} axes @param {Record<number, string>} changes */
function sliced(axes, changes) {
  return axes.map(({ cut }, axis) => changes[axis] ?? cut).join(", ");
}

/** @param {Parts} parts */
function summary(parts) {
  const { tensor, view = {}, operator, report } = parts;
  if (!tensor) {
    return [operator && !report && html("p", { class: "faint" }, "It has no tensor to show.")];
  }
  const { name, seen } = tensor;
  if (!seen) return [html("h3", {}, name), absence(parts, "Its statistics and values")];
  const { model, report: id } = view;
  const download = new URLSearchParams({
    model,
    checksum: seen.checksum,
    step: seen.step,
    name,
    report: id,
  });
  // A step's id is its time.
  const isOld = Number(parts.timeline?.step?.id) - Number(seen.step) > LAG_SECONDS;
  const isInput = !report && !operator?.outputs.some((output) => output.name === name);
  return [
    html("h3", {}, name),
    html(
      "p",
      { class: "facts" },
      html("code", {}, seen.type),
      isOld && html("span", { class: "tag" }, `of the step at ${clock(Number(seen.step))}`),
      isInput && html("span", { class: "tag" }, "its input"),
      seen.pass && html("span", { class: "tag" }, `pass ${seen.pass}`),
      seen.recomputed &&
        html("span", {
          class: "tag",
          title: "No kernel stores it, so it was computed again from values that are stored",
        }, "recomputed"),
      seen.kept &&
        html(
          "a",
          { href: `tensor?${download}`, download: "tensor", class: "download" },
          "Download .npy",
        ),
    ),
    table(STATS_HEADERS, [seen.stats]),
    !seen.kept && absence(parts, "Its values"),
  ];
}

/** Why something is missing, and how to get it. @param {Parts} parts @param {string} subject */
function absence({ view, answer, report }, subject) {
  if (report) return html("p", { class: "hint" }, "The report holds its statistics only.");
  const isOwn = view?.step === "answer" || view?.step.startsWith("token-");
  const reason = view?.step
    ? `${subject} were not watched during that step.`
    : `${subject} come with the next request that computes it.`;
  const canRepeat = answer && answer.state !== "running" && (isOwn || !view?.step);
  return html(
    "p",
    { class: "hint" },
    `${reason} `,
    canRepeat && html("button", { "data-again": "yes" }, "Send mine again"),
    view?.step && !isOwn && html("a", { href: changed({ step: "" }) }, "Go live"),
  );
}

/** @param {Tensor} tensor */
function drawValues({ picture, axes = [], problem }) {
  const choosers = axes.flatMap((axis, number) =>
    axis.size > 1 && axis.size <= MOST_CHOICES ? chooser(axis, number) : []
  );
  fill(place("axes"), choosers);
  for (const select of place("axes").querySelectorAll("select")) {
    select.value = axes[Number(select.name)].cut;
  }
  place("heat-map").hidden = picture?.kind !== "map";
  if (!picture) return;
  const reset = currentView().slice && html("a", { href: changed({ slice: "" }) }, "Reset");
  const remark = problem ? html("span", { class: "alarming" }, problem) : caption(picture, axes);
  fill(place("caption"), remark, " ", reset);
  if (picture.kind === "strings") {
    return fill(
      place("tiles"),
      html("ol", { start: 0 }, picture.strings.map((text) => html("li", {}, text))),
    );
  }
  fill(place("tiles"), picture.kind === "tiles" && tiles(picture, axes));
  paintTiles(picture, place("tiles").querySelectorAll("canvas"));
}

/** @param {Axis} axis @param {number} number */
function chooser({ name, size, cut }, number) {
  const choices = new Set([
    ":",
    cut.includes(":") ? cut : ":",
    ...Array.from({ length: size }, (_, n) => String(n)),
  ]);
  const options = [...choices].map((value) =>
    html("option", { value }, value === ":" ? "all" : value)
  );
  return html(
    "label",
    {},
    `${name} `,
    html("select", { name: number, "aria-label": name }, options),
  );
}

/** @param {Cells} picture @param {Axis[]} axes */
function tiles({ tiles: { axis, start, count }, rows, columns }, axes) {
  return Array.from({ length: count }, (_, tile) => {
    const slice = sliced(axes, { [Number(axis)]: String(start + tile) });
    const canvas = html("canvas", { width: columns.count, height: rows.count });
    return html("a", { href: changed({ slice }) }, canvas, html("span", {}, start + tile));
  });
}

/** @param {NonNullable<Tensor["picture"]>} picture @param {Axis[]} axes */
function caption(picture, axes) {
  if (picture.kind === "strings") {
    const all = counted(picture.count, "string");
    return `${picture.strings.length} of ${all}. The statistics are of their lengths.`;
  }
  const { tiles: { axis, start, count }, rows, columns } = picture;
  const words = [
    rows.block * columns.block > 1 &&
    `A cell is the extreme of ${rows.block} × ${columns.block} values.`,
    !cellsOf(picture).every(Number.isFinite) && "Pink is NaN or Inf.",
    axis !== null ? "Each tile has its own scale." : !showsNumbers(picture) && "Drag to zoom.",
  ].filter(Boolean).join(" ");
  if (axis === null) return words;
  const page = (
    /** @type {string} */ label,
    /** @type {string} */ range,
  ) => [" ", html("a", { href: changed({ slice: sliced(axes, { [axis]: range }) }) }, label)];
  return [
    words,
    ...start > 0 ? page("Earlier tiles", `${Math.max(0, start - 24)}:`) : [],
    ...start + count < axes[axis].size ? page("Later tiles", `${start + count}:`) : [],
  ];
}
