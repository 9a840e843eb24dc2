// Building elements. Strings only ever become text nodes, so no name can become markup.

export function getElement(id) {
  return document.getElementById(id);
}

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Set the text of the element `id`, if it differs: a screen reader announces each change of an alert. */
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== (text ?? "")) element.textContent = text;
}

export function createRow(className, cells) {
  return createElement("tr", { className }, ...cells.map((cell) => createElement("td", {}, cell)));
}

/** Return a table row for the class `name`, with its `color` and `counts`. */
export function createClassRow(name, color, counts) {
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.setProperty("--color", color);
  return createRow("", [createElement("span", {}, swatch, name), ...counts]);
}

export function toPercent(value, total) {
  return `${(100 * value) / total}%`;
}
