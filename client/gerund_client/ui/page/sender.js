// Sending a request, and its answer.

/** @import { Answer, Draw, Tell, View } from "./parts.d.ts" */

import { chosenFile } from "./connection.js";
import { fill, find, html, place } from "./dom.js";
import { address, adjust, changed, currentView } from "./view.js";

/** @param {Tell} tell @returns {Draw} */
export function mountSender(tell) {
  const kind = find("kind", HTMLSelectElement), file = find("file", HTMLInputElement);
  const field = (/** @type {string} */ id) => find(id, HTMLInputElement);
  /** What the model does with text. @type {string | null | undefined} */
  let use;

  function showFields() {
    file.setCustomValidity("");
    for (const each of place("sender").querySelectorAll("[data-kind]")) {
      each.toggleAttribute("hidden", each.getAttribute("data-kind") !== kind.value);
    }
    place("length").hidden = kind.value !== "text" || use === "embed";
    // A hidden field with a bad value would stop the form, and could not say why.
    for (const input of place("sender").querySelectorAll("input")) {
      input.disabled = !!input.closest("#sender [hidden]");
    }
  }

  async function form() {
    if (kind.value === "text") {
      return { text: field("text").value, max_tokens: Number(field("max-tokens").value) };
    }
    if (kind.value === "random") {
      return { shapes: field("shapes").value, seed: Number(field("seed").value) };
    }
    const chosen = await chosenFile(file);
    return chosen && { file: chosen };
  }

  kind.onchange = showFields;
  place("sender").onsubmit = async (event) => {
    event.preventDefault();
    const send = await form();
    if (!send) return;
    adjust({ step: "", report: "" });
    // The view must get there first, so that the request finds its subscriptions.
    dispatchEvent(new Event("hashchange"));
    tell({ send });
  };

  return ({ sender, answer, view }) => {
    if (use !== sender?.text) {
      use = sender?.text;
      kind.options[0].disabled = !use;
      kind.value = use ? "text" : "random";
      showFields();
    }
    fill(place("answer"), answer && described(answer, view ?? {}));
  };
}

/** @param {Answer} answer @param {View} view */
function described({ state, summary, tokens, tripped }, view) {
  const isDone = state === "done";
  const links = tokens.map(({ text, chance }, number) => {
    const step = `token-${number}`;
    const marks = { title: `Chosen with ${chance}`, "aria-current": step === view.step };
    return html(
      "a",
      { ...marks, href: isDone && changed({ step, report: "" }), class: "token" },
      text.replaceAll("\n", "⏎"),
    );
  });
  const reports = address({ model: currentView().model, page: "reports" });
  const next = tokens.length
    ? "Click one to see its step."
    : html("a", { href: changed({ step: "answer", report: "" }) }, "Pause at its step");
  return [
    html("span", { class: "tokens" }, links),
    html(
      "span",
      { class: state === "failed" ? "alarming" : "faint" },
      summary,
      isDone && [". ", next],
    ),
    tripped.length > 0 &&
    html("a", { href: reports, class: "alarming" }, `NaN or Inf appeared at ${tripped[0]}`),
  ];
}
