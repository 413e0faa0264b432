// What the page shows is in its URL's fragment, so it survives a reload and can be shared.

/** @import { View } from "./parts.d.ts" */

/** @returns {View} */
export function currentView() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** An empty value takes its field out. @param {View} view */
export function address(view) {
  return `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
}

/** Of this view with some fields changed. @param {View} changes */
export function changed(changes) {
  return address({ ...currentView(), ...changes });
}

/** Of a fold or an operator, in the same step and colours. @param {View} place */
export function elsewhere(place) {
  return changed({ page: "", fold: "", op: "", tensor: "", slice: "", report: "", ...place });
}

/** For small changes, which the Back button should skip. @param {View} changes */
export function adjust(changes) {
  location.replace(changed(changes));
}
