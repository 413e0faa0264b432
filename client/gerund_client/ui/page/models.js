// The list of the daemon's models.

/** @import { Draw } from "./parts.d.ts" */

import { fill, html, place, table } from "./dom.js";
import { stateOf } from "./header.js";
import { address } from "./view.js";
import { emptyState } from "./wording.js";

const HEADERS = [
  "Model",
  "State",
  "Device",
  ">Size",
  ">Requests/s",
  ">Latency",
  ">Requests",
  ">Failures",
  ">Overflows",
];

/** @type {Draw} */
export function drawModels({ models, daemon }) {
  const rows = (models ?? []).map((model) => {
    const reports = address({ model: model.name, page: "reports" });
    return [
      html("a", { href: address({ model: model.name }) }, model.name),
      stateOf(model),
      ...[model.device, model.size, model.rate, model.latency],
      ...[model.requests.toLocaleString(), model.failures.toLocaleString()],
      model.overflows &&
      html("a", { href: reports, class: "alarming" }, model.overflows.toLocaleString()),
    ];
  });
  fill(
    place("models"),
    html("h2", {}, "Models"),
    html(
      "p",
      { class: "faint" },
      `In the daemon at ${daemon?.socket}. Rates and mean latencies are of the last five seconds.`,
    ),
    rows.length
      ? table(HEADERS, rows)
      : emptyState("No model is loaded. `gectl load model.onnx` loads one, and it shows here."),
  );
}
