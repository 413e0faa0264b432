// What stands around the graph: the trail of folds, the search, and the colours' choice and legend.

/** @import { Draw, Parts } from "./parts.d.ts" */

import { boxRamp, css } from "./colours.js";
import { fill, find, html, onKeys, place } from "./dom.js";
import { adjust, changed, elsewhere } from "./view.js";

/** @returns {Draw} */
export function mountToolbar() {
  const colour = find("colour", HTMLSelectElement), drawMatches = mountSearch();
  colour.onchange = () => adjust({ colour: colour.value });
  let chosen = "";
  return (parts) => {
    if (chosen !== parts.view?.colour) colour.value = chosen = parts.view?.colour ?? "";
    // The server, too, takes an unknown colour for the first.
    if (colour.selectedIndex < 0) colour.selectedIndex = 0;
    const trail = [{ fold: "", label: "Whole model" }, ...parts.level?.trail ?? []];
    fill(
      place("trail"),
      trail.map(({ fold, label }) => html("a", { href: elsewhere({ fold }), title: label }, label)),
    );
    fill(place("legend"), legend(parts));
    drawMatches(parts);
  };
}

/** @param {Parts} parts */
function legend({ colours, view, feeds, level, lost, comparison, timeline }) {
  if (lost) {
    return html("span", { class: "alarming" }, `This model has no ${lost}. Try the search.`);
  }
  if (!level?.boxes.length) return "This model has no inputs, and its outputs are constants.";
  if (feeds?.problem) return html("span", { class: "alarming" }, feeds.problem);
  if (colours) {
    const ramp = `background:linear-gradient(90deg,${boxRamp().map(css)})`;
    return [
      html("b", {}, colours.title),
      ...colours.low ? [colours.low, html("i", { class: "ramp", style: ramp }), colours.high] : [],
      ...colours.alarm ? [html("i", { class: "swatch" }), colours.alarm] : [],
    ];
  }
  if (view?.colour === "none" || view?.report) return "";
  if (view?.colour === "error" && !comparison?.number) {
    return html(
      "a",
      { href: changed({ page: "comparison" }) },
      "Open a comparison to see its errors here.",
    );
  }
  if (view?.colour === "error") return "The comparison has no tensor of this level.";
  if (view?.colour !== "time" && !level.has_floats) {
    return "No box here stores a float tensor. Open one, or colour by time.";
  }
  if (!view?.step) return "The colours come with the next request that runs these operators.";
  return timeline?.step && "These colours were not on during that step.";
}

/** @returns {Draw} */
function mountSearch() {
  const search = find("search", HTMLInputElement), list = place("matches");
  // Enter was pressed before the matches had come.
  let wantsFirst = false, answered = "";

  function close() {
    search.value = "";
    search.dispatchEvent(new Event("input"));
    if (document.activeElement instanceof HTMLElement) document.activeElement.blur();
  }

  function openFirstIfWanted() {
    if (!wantsFirst || answered !== search.value) return;
    wantsFirst = false;
    list.querySelector("a")?.click();
  }

  onKeys({ "/": () => search.focus() });
  list.addEventListener("click", close);
  place("finder").addEventListener("keydown", (event) => {
    const stops = [search, ...list.querySelectorAll("a")];
    const at = stops.findIndex((stop) => stop === document.activeElement);
    if (event.key === "ArrowDown") stops[at + 1]?.focus();
    else if (event.key === "ArrowUp") stops[at - 1]?.focus();
    else if (event.key === "Escape") close();
    else if (event.key === "Enter" && at === 0) wantsFirst = true;
    else return;
    event.preventDefault();
    openFirstIfWanted();
  });

  return ({ matches }) => {
    answered = matches?.search ?? "";
    const links = (matches?.found ?? []).map(({ title, detail, to }) =>
      html("a", { href: elsewhere(to) }, title, html("small", {}, detail))
    );
    const nothing = html("p", { class: "faint" }, "No module, operator or tensor has those words.");
    fill(list, answered.trim() && (links.length ? links : nothing));
    openFirstIfWanted();
  };
}
