// A comparison, in the page that `gectl compare --html` writes.

/** @import { Draw, Tell } from "./parts.d.ts" */

import { chosenFile } from "./connection.js";
import { fill, find, html, place } from "./dom.js";
import { address } from "./view.js";
import { emptyState } from "./wording.js";

const HOW =
  "Save one with `gectl compare model.onnx reference.onnx --random --json > comparison.json`, and choose that file above.";

/** @param {Tell} tell @returns {Draw} */
export function mountComparison(tell) {
  const field = find("comparison-file", HTMLInputElement);
  field.onchange = async () => {
    const comparison = await chosenFile(field);
    if (comparison) tell({ comparison });
    // The same file may be chosen again after another run.
    if (comparison) field.value = "";
  };
  return ({ comparison, view }) => {
    const model = view?.model ?? "", number = comparison?.number;
    fill(
      place("comparison-status"),
      html("span", { class: "alarming" }, comparison?.problem),
      number &&
        html("a", { href: address({ model, colour: "error" }) }, "Show the errors on the graph"),
    );
    const frame = {
      src: `comparison?${new URLSearchParams({ model, number: String(number) })}`,
      sandbox: "allow-same-origin allow-top-navigation-by-user-activation",
      title: "The comparison",
    };
    fill(place("comparison-report"), number ? html("iframe", frame) : emptyState(HOW));
  };
}
