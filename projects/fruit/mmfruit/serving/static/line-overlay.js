// The counting lines over the frame, and dragging them with a mouse, a pen or a finger.

import { getElement, toPercent } from "./dom.js";

// In CSS pixels: the radius of what a finger can grab, and of what is drawn there.
const HANDLE_RADIUS = 22;
const KNOB_RADIUS = 9;

export class LineOverlay {
  #svg = getElement("line-overlay");
  #lines = [];
  #size = [1, 1];
  #drag = null;

  /** `onMove(index, endpoints)` is called during a drag, and `onDrop()` at its end. */
  constructor(onMove, onDrop) {
    this.#svg.onpointerdown = (event) => this.#startDrag(event);
    this.#svg.onpointermove = (event) => {
      if (event.pointerId === this.#drag?.pointerId) onMove(this.#drag.index, this.#computeEndpoints(event));
    };
    this.#svg.onlostpointercapture = (event) => {
      if (event.pointerId !== this.#drag?.pointerId) return;
      this.#drag = null;
      onDrop();
    };
  }

  get isDragging() {
    return this.#drag !== null;
  }

  /** Draw `lines`, each a `name` and `endpoints` in pixels of a frame of `size`. */
  showLines(lines, size) {
    this.#lines = lines;
    this.#size = size;
    // Elements are reused, since a touch is lost when its target is removed.
    while (this.#svg.children.length > lines.length) this.#svg.lastChild.remove();
    while (this.#svg.children.length < lines.length) this.#svg.append(createLineGroup());
    lines.forEach((line, index) => updateLineGroup(this.#svg.children[index], line, index, size));
  }

  #startDrag(event) {
    if (this.#drag || event.button !== 0 || !event.target.matches(".handle")) return;
    const index = [...this.#svg.children].indexOf(event.target.parentNode);
    const { end } = event.target.dataset;
    const movedEnds = end === undefined ? [0, 1] : [Number(end)];
    const origin = [event.clientX, event.clientY];
    this.#drag = { pointerId: event.pointerId, index, movedEnds, origin, endpoints: this.#lines[index].endpoints };
    this.#svg.setPointerCapture(event.pointerId);
    event.preventDefault();
  }

  /** Return the dragged line's endpoints for the pointer of `event`. No end moves out of the frame. */
  #computeEndpoints(event) {
    const { movedEnds, origin, endpoints } = this.#drag;
    const scale = this.#size[0] / this.#svg.getBoundingClientRect().width;
    const movedEndpoints = [...endpoints];
    [event.clientX, event.clientY].forEach((position, axis) => {
      const coordinates = movedEnds.map((end) => endpoints[2 * end + axis]);
      const minShift = Math.min(0, -Math.min(...coordinates));
      const maxShift = Math.max(0, this.#size[axis] - Math.max(...coordinates));
      const shift = Math.min(Math.max((position - origin[axis]) * scale, minShift), maxShift);
      for (const end of movedEnds) movedEndpoints[2 * end + axis] = Math.round(endpoints[2 * end + axis] + shift);
    });
    return movedEndpoints;
  }
}

function createLineGroup() {
  const group = createSvgElement("g");
  group.append(
    ...["outline", "stroke", "handle"].map((className) => createSvgElement("line", { class: className })),
    ...[0, 1].map((end) => createSvgElement("circle", { class: "knob", r: KNOB_RADIUS, "data-end": end })),
    ...[0, 1].map((end) => createSvgElement("circle", { class: "handle", r: HANDLE_RADIUS, "data-end": end })),
    createSvgElement("text", { dy: -10 }),
  );
  return group;
}

function updateLineGroup(group, { name, endpoints }, lineIndex, size) {
  const [x1, y1, x2, y2] = endpoints.map((coordinate, index) => toPercent(coordinate, size[index % 2]));
  for (const line of group.querySelectorAll("line")) setAttributes(line, { x1, y1, x2, y2 });
  for (const circle of group.querySelectorAll("circle")) {
    setAttributes(circle, circle.dataset.end === "0" ? { cx: x1, cy: y1 } : { cx: x2, cy: y2 });
  }
  // Staggered along the lines, so that the names of adjacent ones do not meet.
  const fraction = 0.12 * (1 + (lineIndex % 7));
  const [x, y] = [0, 1].map((axis) => endpoints[axis] + fraction * (endpoints[axis + 2] - endpoints[axis]));
  const isOnLeft = x > size[0] / 2;
  const text = group.querySelector("text");
  text.textContent = name;
  setAttributes(text, { x: toPercent(x, size[0]), y: toPercent(y, size[1]) });
  setAttributes(text, { dx: isOnLeft ? -12 : 12, "text-anchor": isOnLeft ? "end" : "start" });
}

function createSvgElement(tag, attributes = {}) {
  return setAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
