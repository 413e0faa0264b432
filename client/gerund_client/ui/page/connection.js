// The socket to `gectl ui`, which is told the view and sends the parts that changed.

/** @import { Parts, Tell } from "./parts.d.ts" */

const RETRY_MILLISECONDS = 1000;
const MOST_FILE_BYTES = 64 << 20;

/**
 * @param {() => void} opened
 * @param {(parts: Parts | null) => void} draw Gets all parts, or null without a server.
 * @returns {Tell}
 */
export function connect(opened, draw) {
  /** @type {WebSocket} */
  let socket;

  /** @type {Tell} */
  function tell(message) {
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
  }

  function open() {
    /** @type {Parts} */
    const parts = {};
    socket = new WebSocket(`ws://${location.host}${location.pathname.replace(/[^/]*$/, "socket")}`);
    socket.onopen = opened;
    socket.onmessage = ({ data }) => {
      const started = performance.now();
      requestAnimationFrame(() => tell({ drawn: (performance.now() - started) / 1000 }));
      draw(Object.assign(parts, JSON.parse(data)));
    };
    socket.onclose = () => {
      draw(null);
      setTimeout(open, RETRY_MILLISECONDS);
    };
  }

  open();
  return tell;
}

/**
 * The file that was chosen, as the server takes it. If there is none, the field says why.
 * @param {HTMLInputElement} field
 * @returns {Promise<{name: string, content: string} | null>}
 */
export function chosenFile(field) {
  return new Promise((resolve) => {
    const refuse = (/** @type {string} */ reason) => {
      // Choosing the same file again would otherwise be no change.
      field.value = "";
      field.setCustomValidity(reason);
      field.reportValidity();
      field.addEventListener("input", () => field.setCustomValidity(""), { once: true });
      resolve(null);
    };
    const file = field.files?.[0];
    if (!file) return refuse("Choose a file first.");
    if (file.size > MOST_FILE_BYTES) return refuse(`${file.name} is over the page's 64 MiB.`);
    const reader = new FileReader();
    reader.onerror = () => refuse(`${file.name} cannot be read. Choose it again.`);
    reader.onload = () => {
      resolve({ name: file.name, content: String(reader.result).split(",")[1] ?? "" });
    };
    reader.readAsDataURL(file);
  });
}
