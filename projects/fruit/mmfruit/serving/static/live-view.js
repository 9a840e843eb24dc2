// The view of the video source, with its tracks and totals.

import { requestJson } from "./api.js";
import { createClassRow, createRow, getElement, setText } from "./dom.js";
import { Frame } from "./frame.js";
import { LineEditor } from "./line-editor.js";

// Milliseconds from one request for a frame to the next.
const FRAME_INTERVAL = 50;
// The same while the source sends no frames.
const IDLE_INTERVAL = 500;
// Milliseconds before a failed request is repeated.
const RETRY_INTERVAL = 1000;
// Milliseconds after which a request has failed.
const REQUEST_TIMEOUT = 10000;
const STATUS_TEXTS = {
  connecting: "Connecting",
  playing: "Playing",
  counting: "Live",
  no_frames: "No signal",
  black: "Black image",
  frozen: "Frozen image",
};

export class LiveView {
  #info;
  #frame = new Frame(getElement("live-frame"));
  #lineEditor;
  #sequence = 0;
  #isIdle = false;

  constructor(info) {
    this.#info = info;
    this.#lineEditor = new LineEditor(info);
    this.#pollState();
  }

  /** One request at a time, so that a slow network skips frames and never falls behind. */
  async #pollState() {
    while (true) {
      const isVisible = !document.hidden && !getElement("live-view").hidden;
      const delay = waitMilliseconds(this.#isIdle ? IDLE_INTERVAL : FRAME_INTERVAL);
      try {
        if (isVisible) await this.#updateState();
      } catch (error) {
        // A restarted server numbers its frames anew.
        this.#sequence = 0;
        const message = error.status === 401 ? "The token has changed. Reload the page." : error.message;
        this.#showStatus("no_frames", message);
        await waitMilliseconds(RETRY_INTERVAL);
      }
      await delay;
    }
  }

  async #updateState() {
    const editCount = this.#lineEditor.editCount;
    const state = await requestJson(`live?after=${this.#sequence}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT) });
    this.#showStatus(state.status, state.error);
    if (state.frame) {
      this.#sequence = state.frame.sequence;
      this.#showFrame(state.frame);
      this.#showTotals(state.frame.totals, state.file_totals);
    }
    // A response to a request from before an edit would undo that edit.
    if (state.frame_size && editCount === this.#lineEditor.editCount) this.#lineEditor.showState(state);
  }

  #showStatus(status, error) {
    this.#isIdle = status === "connecting" || status === "no_frames";
    setText("live-status", STATUS_TEXTS[status]);
    setText("live-error", error);
    getElement("live-status").classList.toggle("ok", status === "counting" || status === "playing");
    getElement("live-frame").classList.toggle("stale", status === "no_frames");
  }

  #showFrame({ preview, size, number, dropped_frames: droppedCount, tracks }) {
    const { classes, colors, source } = this.#info;
    const overlays = tracks.map(({ id, label, box, is_counted: isCounted }) => ({
      box,
      isCounted,
      caption: `${id} ${label}`,
      color: colors[classes.indexOf(label)],
    }));
    getElement("live-placeholder").hidden = true;
    this.#frame.showImage(preview, size, overlays);
    const droppedText = droppedCount ? ` · ${droppedCount} dropped` : "";
    setText("live-caption", `${source} · ${size.join(" × ")} · frame ${number}${droppedText}`);
  }

  #showTotals(totals, fileTotals) {
    const { classes, colors } = this.#info;
    const rows = [
      createRow("heading", ["Class", ...totals.map(({ line }) => `Line ${line}`)]),
      ...classes.map((name, index) => createClassRow(name, colors[index], totals.map(({ counts }) => counts[index]))),
      createRow("sum", ["Total", ...totals.map(sumCounts)]),
    ];
    if (fileTotals) rows.push(createRow("file-sum", ["Whole file", ...fileTotals.map(sumCounts)]));
    getElement("live-totals").replaceChildren(...rows);
  }
}

function sumCounts({ counts }) {
  return counts.reduce((sum, count) => sum + count, 0);
}

function waitMilliseconds(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
