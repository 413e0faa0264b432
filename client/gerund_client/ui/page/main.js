// Joins the views to the server, and shows the one that the URL names.

/** @import { Draw, Parts } from "./parts.d.ts" */

import { DARK } from "./colours.js";
import { mountComparison } from "./comparison.js";
import { connect } from "./connection.js";
import { fill, find, place } from "./dom.js";
import { mountGraph } from "./graph.js";
import { mountHeader } from "./header.js";
import { drawModels } from "./models.js";
import { drawOperator } from "./operator.js";
import { drawReport, drawReports } from "./reports.js";
import { mountSender } from "./sender.js";
import { mountTensor } from "./tensor.js";
import { mountTimeline } from "./timeline.js";
import { mountToolbar } from "./toolbar.js";
import { currentView } from "./view.js";
import { emptyState } from "./wording.js";

const search = find("search", HTMLInputElement);
const tell = connect(announce, draw);
let redraw = () => {};
const drawHeader = mountHeader();
/** @type {Record<string, Draw[]>} */
const pages = {
  models: [drawModels],
  reports: [drawReports],
  comparison: [mountComparison(tell)],
  workspace: [
    drawOperator,
    drawReport,
    mountTensor(tell),
    mountToolbar(),
    mountTimeline(),
    mountSender(tell),
    // Last, since it fits itself to the room that the others leave.
    mountGraph(),
  ],
};

function wholeView() {
  return { ...currentView(), search: search.value, hidden: document.hidden ? "yes" : "" };
}

function announce() {
  document.body.ariaBusy = "true";
  tell({ view: wholeView() });
}

/** The page to show, and what to say in its place. @param {Parts | null} parts */
function choose(parts) {
  if (!parts) {
    return [
      "message",
      "Gerund's page has lost `gectl ui`. If that was stopped, start it again and open the new address.",
    ];
  }
  const { model, page } = parts.view ?? {};
  if (!parts.models) return ["message", "Asking the daemon…"];
  if (parts.daemon?.problem) {
    return ["message", `${parts.daemon.problem}. This page goes on when the daemon answers.`];
  }
  if (!model) return ["models"];
  if (page === "comparison" || (page === "reports" && parts.groups?.length)) return [page];
  if (parts.obstacle) return ["message", parts.obstacle];
  if (page === "reports") return [page];
  if (parts.level) return ["workspace"];
  return ["message", `Waiting for the graph of ${model}. Its worker answers between two runs.`];
}

/** @param {Parts | null} parts */
function draw(parts) {
  redraw = () => draw(parts);
  const [shown, message] = choose(parts);
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== shown;
  fill(place("message"), message && emptyState(message));
  drawHeader(parts ?? {});
  if (!parts) return;
  for (const drawPart of pages[shown] ?? []) drawPart(parts);
  /** @type {Record<string, string>} */
  const wanted = wholeView();
  const isCurrent = Object.entries(parts.view ?? {}).every(([k, v]) => v === (wanted[k] ?? ""));
  document.body.ariaBusy = String(!isCurrent || !parts.feeds?.live || shown === "message");
}

addEventListener("hashchange", announce);
addEventListener("resize", () => redraw());
DARK.addEventListener("change", () => redraw());
search.addEventListener("input", announce);
document.addEventListener("visibilitychange", announce);
