// An image with boxes and labels over it.

import { createElement, toPercent } from "./dom.js";

// These three match `.box span` in style.css.
const LABEL_FONT = "600 12px system-ui, sans-serif";
const LABEL_HEIGHT = 16;
const LABEL_PADDING = 8;

const textContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: LABEL_FONT });

export class Frame {
  #element;
  #size = [1, 1];
  #overlays = [];

  constructor(element) {
    this.#element = element;
    new ResizeObserver(() => this.#renderBoxes()).observe(element);
  }

  /**
   * Show the image at `url`. `size` is the original's width and height, in whose pixels each of `overlays` has its
   * `box`. They also have a `caption`, a `color` and optionally `isCounted`.
   */
  showImage(url, size, overlays) {
    this.#size = size;
    this.#overlays = overlays;
    this.#element.querySelector("img").src = url;
    this.#element.style.setProperty("--ratio", size[0] / size[1]);
    this.#element.hidden = false;
    this.#renderBoxes();
  }

  #renderBoxes() {
    const frameWidth = this.#element.clientWidth;
    const scale = frameWidth / this.#size[0];
    // The center of each box, and then each label that is shown.
    const obstacles = this.#overlays.map(({ box: [x0, y0, x1, y1] }) => {
      const center = [(scale * (x0 + x1)) / 2, (scale * (y0 + y1)) / 2];
      return [...center, ...center];
    });
    const boxes = this.#overlays.map((overlay) => {
      const label = createLabel(overlay, scale, frameWidth, obstacles);
      return createBox(overlay, this.#size, label);
    });
    this.#element.querySelector(".boxes").replaceChildren(...boxes);
  }
}

function createBox({ box: [x0, y0, x1, y1], color, isCounted }, [width, height], label) {
  const box = createElement("div", { className: isCounted ? "box counted" : "box" }, label);
  box.style.setProperty("--color", color);
  box.style.left = toPercent(x0, width);
  box.style.top = toPercent(y0, height);
  box.style.width = toPercent(x1 - x0, width);
  box.style.height = toPercent(y1 - y0, height);
  return box;
}

/** A label stays inside the frame. If it would cover one of `obstacles`, it shows only under the pointer. */
function createLabel({ box, caption }, scale, frameWidth, obstacles) {
  const [x0, y0, x1] = box.map((coordinate) => coordinate * scale);
  const width = textContext.measureText(caption).width + LABEL_PADDING;
  const isInside = y0 < LABEL_HEIGHT;
  const isRightAligned = x0 + width > frameWidth;
  const left = isRightAligned ? x1 - width : x0;
  const top = isInside ? y0 : y0 - LABEL_HEIGHT;
  const labelRect = [left, top, left + width, top + LABEL_HEIGHT];
  const isOverlapping = obstacles.some(
    (rect) => rect[0] < labelRect[2] && labelRect[0] < rect[2] && rect[1] < labelRect[3] && labelRect[1] < rect[3],
  );
  if (!isOverlapping) obstacles.push(labelRect);
  const label = createElement("span", {}, caption);
  label.classList.toggle("inside", isInside);
  label.classList.toggle("right-aligned", isRightAligned);
  label.classList.toggle("overlapping", isOverlapping);
  return label;
}
