// The view in which a user drops an image and sees its boxes.

import { requestJson } from "./api.js";
import { createClassRow, getElement, setText } from "./dom.js";
import { Frame } from "./frame.js";

export class ImageView {
  #info;
  #frame = new Frame(getElement("image-frame"));
  #file = null;
  // Null until the slider moves, since the slider rounds the model's threshold.
  #scoreThreshold = null;
  #requestCount = 0;

  constructor(info) {
    this.#info = info;
    const fileInput = getElement("file-input");
    getElement("choose-button").onclick = () => fileInput.click();
    fileInput.onchange = () => {
      this.detectFile(fileInput.files[0]);
      fileInput.value = "";
    };

    const scoreInput = getElement("score-input");
    scoreInput.value = info.score;
    setText("score-output", info.score.toFixed(2));
    scoreInput.oninput = () => setText("score-output", scoreInput.valueAsNumber.toFixed(2));
    scoreInput.onchange = () => {
      this.#scoreThreshold = scoreInput.valueAsNumber;
      this.detectFile(this.#file);
    };
  }

  async detectFile(file) {
    if (!file) return;
    const requestNumber = ++this.#requestCount;
    const query = this.#scoreThreshold === null ? "" : `?score=${this.#scoreThreshold}`;
    getElement("image-stage").ariaBusy = "true";
    const result = await requestJson(`preview${query}`, { method: "POST", body: file }).catch((error) => error);
    // A later image has replaced this one.
    if (requestNumber !== this.#requestCount) return;
    getElement("image-stage").ariaBusy = "false";
    if (result instanceof Error) {
      setText("image-error", `${file.name}: ${result.message.replace(/^upload: /, "")}`);
      return;
    }
    this.#file = file;
    this.#showResult(result);
  }

  #showResult({ preview, width, height, detections }) {
    const { classes, colors } = this.#info;
    const overlays = detections.map(({ label, score, box }) => ({
      box,
      caption: `${label} ${score.toFixed(2)}`,
      color: colors[classes.indexOf(label)],
    }));
    const rows = classes.map((name, index) => {
      const count = detections.filter(({ label }) => label === name).length;
      return createClassRow(name, colors[index], [count]);
    });
    getElement("drop-hint").hidden = true;
    this.#frame.showImage(preview, [width, height], overlays);
    getElement("image-counts").replaceChildren(...rows);
    setText("image-total", String(detections.length));
    setText("image-caption", `${this.#file.name} · ${width} × ${height}`);
    setText("image-error", "");
  }
}
