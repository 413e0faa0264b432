// The model's name, tabs and figures, and the notices under them.

/** @import { Draw, Model, Parts } from "./parts.d.ts" */

import { fill, html, onClick, place } from "./dom.js";
import { address, currentView } from "./view.js";
import { clock, counted } from "./wording.js";

/** @returns {Draw} */
export function mountHeader() {
  let dismissed = 0;
  onClick(place("alerts"), "dismiss", (time) => {
    dismissed = Number(time);
    fill(place("alerts"));
  });
  return (parts) => {
    const { model } = currentView();
    const row = parts.models?.find(({ name }) => name === model);
    document.title = model ? `${model} · Gerund` : "Gerund";
    fill(
      place("header"),
      html("a", { href: "#", class: "brand", title: "All models" }, "Gerund"),
      model && [html("h1", {}, model), tabs(parts)],
      html("span", { class: "figures" }, row && !parts.daemon?.problem && figures(row)),
    );
    const notices = parts.notices?.filter(({ time }) => time > dismissed) ?? [];
    fill(
      place("alerts"),
      notices.map(({ text, time }) => html("span", {}, `${text}, at ${clock(time)}.`)),
      notices.length > 0 && html("button", { "data-dismiss": notices.at(-1)?.time }, "Dismiss"),
    );
  };
}

/** @param {Parts} parts */
function tabs(parts) {
  const { model, page = "" } = currentView();
  const count = parts.groups?.length;
  const links = [["", "Graph"], ["reports", "Reports"], ["comparison", "Comparison"]].map((
    [name, label],
  ) =>
    html(
      "a",
      { href: address({ model, page: name }), "aria-current": name === page && "page" },
      label,
      name === "reports" && !!count && html("span", { class: "count" }, count),
    )
  );
  return html("nav", { "aria-label": "Views" }, links);
}

/** @param {Model} model */
function figures(model) {
  return [
    stateOf(model),
    html("span", {}, `${model.rate} requests/s`),
    html("span", {}, `latency ${model.latency}`),
    html(
      "span",
      { class: model.overflows && "alarming" },
      counted(model.overflows, "overflow"),
    ),
  ];
}

/** @param {Model} model */
export function stateOf({ state }) {
  return html("span", { class: `state ${state}` }, state);
}
