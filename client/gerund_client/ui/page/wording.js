// Values as words.

import { html } from "./dom.js";

export const STATS_HEADERS = [">Min", ">Max", ">Mean", ">L2", ">NaN", ">Inf"];

/** With the date unless it is today. @param {number} seconds */
export function clock(seconds) {
  const time = new Date(seconds * 1000);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? time.toLocaleTimeString() : time.toLocaleString();
}

/** Keeps the end, which tells a name from its neighbours. @param {string} text @param {number} most */
export function shortened(text, most) {
  const letters = [...text];
  if (letters.length <= most) return text;
  // The last letters of a word that was cut tell nothing.
  return `…${letters.slice(1 - most).join("").replace(/^[^./ ]{0,4}[./ ](?=.{6})/u, "")}`;
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

/** A token whose blanks can be seen. @param {string} text */
export function visible(text) {
  return text.replaceAll("\n", "⏎").replaceAll("\t", "⇥").trim() || "␣";
}

/** What stands between backticks is set as a command. @param {string} text */
export function withCommands(text) {
  return text.split("`").map((part, place) => place % 2 ? html("code", {}, part) : part);
}

/** What a view says when it has nothing to show. @param {string} text */
export function emptyState(text) {
  return html("p", { class: "empty" }, withCommands(text));
}
