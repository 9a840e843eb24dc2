// The list of counting lines: editing them, sending them to the server, and saving them.

import { requestJson } from "./api.js";
import { createElement, getElement, setText } from "./dom.js";
import { LineOverlay } from "./line-overlay.js";

const COORDINATE_NAMES = ["x0", "y0", "x1", "y1"];
const DOWNLOAD_NAME = "line.toml";
// A new line is this fraction of the frame away from the last one.
const NEW_LINE_OFFSET = 0.15;

export class LineEditor {
  // Increases when an edit is sent, and when it is answered.
  editCount = 0;
  #configName;
  #overlay;
  // What the server last accepted.
  #state = null;
  #lines = [];
  // Requests are chained, so that a save follows the edits before it.
  #requests = Promise.resolve();
  #pendingCount = 0;

  constructor({ config }) {
    this.#configName = config;
    this.#overlay = new LineOverlay(
      (index, endpoints) => this.#updateLine(index, { endpoints }),
      () => this.#sendLines(),
    );
    getElement("add-button").onclick = () => this.#addLine();
    getElement("save-button").onclick = () => this.#queueRequest(() => this.#saveConfig());
    setText("save-button", config ? `Save to ${config}` : `Download ${DOWNLOAD_NAME}`);
    setText("count-command", `mmfruit count WEIGHTS SOURCE --config ${config ?? DOWNLOAD_NAME}`);
  }

  /** Show the server's `state`, unless the user's own edit is under way. */
  showState(state) {
    if (this.#overlay.isDragging || this.#pendingCount) return;
    const hasChanged = state.revision !== this.#state?.revision || !isEqual(state.lines, this.#state.lines);
    this.#state = state;
    getElement("line-card").hidden = false;
    setText("save-status", state.is_saved ? "Saved" : "Not saved");
    getElement("save-status").classList.toggle("ok", state.is_saved);
    if (!hasChanged) return;
    setText("line-error", state.notice);
    this.#showLines(state.lines);
  }

  #showLines(lines) {
    const list = getElement("line-list");
    // Rows are reused, and only changed values are written, so that typing is not disturbed.
    while (list.children.length > lines.length) list.lastChild.remove();
    while (list.children.length < lines.length) list.append(this.#createRow(list.children.length));
    lines.forEach(({ name, endpoints }, index) => {
      const inputs = list.children[index].querySelectorAll("input");
      [name, ...endpoints].forEach((value, inputIndex) => {
        const input = inputs[inputIndex];
        if (input !== document.activeElement || input.defaultValue !== String(value)) input.value = value;
        input.defaultValue = value;
      });
      list.children[index].querySelector("button").disabled = lines.length === 1;
    });
    this.#lines = lines;
    this.#overlay.showLines(lines, this.#state.frame_size);
  }

  #createRow(index) {
    const nameInput = createElement("input", { className: "line-name", ariaLabel: "Line name", maxLength: 60 });
    const removeButton = createElement("button", {}, "Remove");
    const coordinateInputs = COORDINATE_NAMES.map(() => createElement("input", { type: "number", step: "any" }));
    const labels = COORDINATE_NAMES.map((name, axis) => createElement("label", {}, name, coordinateInputs[axis]));
    const row = createElement("li", {}, nameInput, removeButton, ...labels);
    removeButton.onclick = () => {
      this.#showLines(this.#lines.toSpliced(index, 1));
      this.#sendLines();
    };
    row.onchange = () => {
      const endpoints = coordinateInputs.map((input) => input.valueAsNumber || 0);
      this.#updateLine(index, { name: nameInput.value.trim(), endpoints });
      this.#sendLines();
    };
    return row;
  }

  #updateLine(index, changes) {
    this.#showLines(this.#lines.with(index, { ...this.#lines[index], ...changes }));
  }

  /** Add a line across the frame. It has the last line's orientation, which suits the config's `direction`. */
  #addLine() {
    const [x0, y0, x1, y1] = this.#lines.at(-1).endpoints;
    const [width, height] = this.#state.frame_size;
    const isVertical = Math.abs(y1 - y0) >= Math.abs(x1 - x0);
    const lastFraction = isVertical ? (x0 + x1) / 2 / width : (y0 + y1) / 2 / height;
    const fraction = lastFraction < 1 - 1.5 * NEW_LINE_OFFSET ? lastFraction + NEW_LINE_OFFSET : NEW_LINE_OFFSET;
    const [x, y] = [width, height].map((length) => Math.round(fraction * length));
    let number = this.#lines.length + 1;
    while (this.#lines.some(({ name }) => name === String(number))) number += 1;
    const line = { name: String(number), endpoints: isVertical ? [x, 0, x, height] : [0, y, width, y] };
    this.#showLines([...this.#lines, line]);
    this.#sendLines();
  }

  #sendLines() {
    const lines = this.#lines;
    this.#queueRequest(async () => {
      // A tap on a line must not reset the totals.
      if (isEqual(lines, this.#state.lines)) return;
      this.#state = await requestJson("lines", { method: "PUT", body: JSON.stringify(lines) });
      setText("save-status", "Not saved");
      getElement("save-status").classList.remove("ok");
    });
  }

  async #saveConfig() {
    const { text } = await requestJson("config", { method: "POST" });
    if (this.#configName) return;
    const href = `data:application/toml;charset=utf-8,${encodeURIComponent(text)}`;
    createElement("a", { href, download: DOWNLOAD_NAME }).click();
  }

  /** Run `sendRequest` after the earlier requests. If the server rejects it, the lines return to the server's. */
  #queueRequest(sendRequest) {
    this.editCount += 1;
    this.#pendingCount += 1;
    setText("line-error", "");
    this.#requests = this.#requests
      .then(sendRequest)
      .catch((error) => setText("line-error", error.message))
      .finally(() => {
        this.editCount += 1;
        this.#pendingCount -= 1;
        if (!this.#pendingCount && !this.#overlay.isDragging) this.#showLines(this.#state.lines);
      });
  }
}

function isEqual(lines, otherLines) {
  return JSON.stringify(lines) === JSON.stringify(otherLines);
}
