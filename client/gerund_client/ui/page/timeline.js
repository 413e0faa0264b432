// Pausing, and stepping through recent requests.

/** @import { Draw, Parts, Step } from "./parts.d.ts" */

import { fill, html, onClick, onKeys, place } from "./dom.js";
import { adjust } from "./view.js";
import { clock, visible } from "./wording.js";

/** @returns {Draw} */
export function mountTimeline() {
  /** @type {Parts} */
  let parts = {};

  /** @param {string | null | undefined} step */
  const go = (step) => step && adjust({ step, report: "" });
  // The latest step may lack the tensor that is on the screen, which the pause is for.
  const pause = () => go(parts.tensor?.seen?.step ?? parts.timeline?.step?.id);
  /** @type {Record<string, () => void>} */
  const actions = {
    toggle: () => isHeld(parts) ? adjust({ step: "", report: "" }) : pause(),
    earlier: () => go(parts.timeline?.step?.earlier),
    later: () => go(parts.timeline?.step?.later),
  };
  onClick(place("timeline"), "action", (name) => actions[name]());
  onKeys({ p: actions.toggle, ",": actions.earlier, ".": actions.later });

  return (given) => {
    parts = given;
    const step = parts.timeline?.step, held = isHeld(parts);
    const button = (
      /** @type {string} */ action,
      /** @type {string} */ label,
      /** @type {unknown} */ works,
    ) => ({ "data-action": action, title: label, "aria-label": label, disabled: !works });
    fill(
      place("timeline"),
      html("span", { class: `state ${held ? "paused" : "ready"}` }, held ? "Paused" : "Live"),
      html(
        "button",
        button("toggle", held ? "Go live" : "Pause", held || step),
        held ? "Go live" : "Pause",
      ),
      html("button", button("earlier", "Earlier step", step?.earlier), "‹"),
      html("button", button("later", "Later step", step?.later), "›"),
      html("span", { class: "faint" }, step ? describe(step, parts) : absence(parts)),
    );
  };
}

/** @param {Parts} parts */
function isHeld({ view }) {
  return Boolean(view?.step || view?.report);
}

/** @param {Step} step @param {Parts} parts */
function describe({ number, time, request, position, tokens, last_token }, { timeline }) {
  const read = tokens > 1
    ? `${tokens} tokens from ${position}`
    : `“${visible(last_token)}” at ${position}`;
  return [
    `Step ${number} of ${timeline?.count}`,
    tokens && `reads ${read}`,
    clock(time),
    request,
  ].filter(Boolean).join(" · ");
}

/** @param {Parts} parts */
function absence({ view, answer, feeds }) {
  if (view?.report) return "At a report's request.";
  if (view?.step) {
    return answer?.state === "running" ? "Waiting for the answer…" : "That step is not kept.";
  }
  if (!feeds?.count) return "Pick an operator, or a live colour, to see requests.";
  return "No request has come yet. Wait for one, or send your own.";
}
