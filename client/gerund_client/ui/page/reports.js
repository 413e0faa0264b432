// Overflow and watch reports: the list of them, and one beside its operator.

/** @import { Draw, Group } from "./parts.d.ts" */

import { fill, html, place, table } from "./dom.js";
import { address, changed } from "./view.js";
import { clock, counted, emptyState, STATS_HEADERS } from "./wording.js";

/** @type {Draw} */
export function drawReports({ groups, view }) {
  const model = view?.model ?? "";
  const nothing = `No operator of ${model} has made NaN or Inf, and no watch has had a hit. ` +
    `\`gectl watch ${model} --when 'absmax > 1000' --store\` sets one.`;
  fill(
    place("reports"),
    html("h2", {}, "Overflows and watches"),
    groups?.length ? groups.map((group) => card(model, group)) : emptyState(nothing),
  );
}

/** @param {string} model @param {Group} group */
function card(
  model,
  { op_name: op, op_type, module, cause, message, count, last_time, watch, reports },
) {
  const link = (/** @type {string} */ report) => ({ href: address({ model, op, report }) });
  const facts = [
    module && `in ${module}`,
    watch && `watch ${watch}`,
    counted(count, "request"),
    `last at ${clock(last_time)}`,
  ];
  return html(
    "article",
    {},
    html(
      "h3",
      {},
      html("span", { class: "count" }, cause),
      " ",
      html("a", link(reports[0]?.id ?? ""), `${op_type} ${op}`),
    ),
    html("p", {}, message),
    html("p", { class: "faint" }, facts.filter(Boolean).join(" · ")),
    html(
      "p",
      { class: "facts" },
      reports.length > 0 && "Reports of",
      reports.map(({ id, time, request }) =>
        html("a", { ...link(id), title: clock(time) }, request)
      ),
    ),
  );
}

/** @type {Draw} */
export function drawReport({ report, tensor }) {
  if (!report || "problem" in report) {
    const gone = report && `${report.problem}. Newer ones are under Reports.`;
    return fill(place("report"), gone && html("p", { class: "hint alarming" }, gone));
  }
  const rows = report.tensors.map(({ role, name, type, stats }) => {
    const marks = { title: `${name} ${type}`, "aria-current": name === tensor?.name };
    return [
      role,
      html("a", { ...marks, href: changed({ tensor: name, slice: "" }) }, name),
      ...brief(stats),
    ];
  });
  const download = {
    href: `report?${new URLSearchParams({ report: report.id })}`,
    download: "report",
  };
  fill(
    place("report"),
    html("p", { class: "hint verdict" }, report.message),
    html(
      "p",
      { class: "faint" },
      `Request ${report.request} at ${clock(report.time)}.`,
      report.is_of_another_version && " The model has been swapped since.",
    ),
    table(["", "Tensor", ...brief(STATS_HEADERS)], rows),
    report.commands.length
      ? [
        html(
          "p",
          { class: "facts" },
          "To replay it, with your model's file:",
          html("a", { ...download, class: "download" }, "Download the report"),
        ),
        html("pre", {}, report.commands.join("\n")),
      ]
      : html("p", { class: "faint" }, "It cannot be replayed: the request's inputs were not kept."),
  );
}

/** Without the mean and the L2 norm. @param {string[]} stats */
function brief([min, max, , , nan, inf]) {
  return [min, max, nan, inf];
}
