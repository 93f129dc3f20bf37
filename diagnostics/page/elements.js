// Making elements, and writing numbers. Strings become text nodes and are never parsed, so a name from
// a model stays text.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.addEventListener("click", value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);

const figures = (number) => String(Number(number.toPrecision(3)));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const timeText = (us) => (us < 1e4 ? `${us.toFixed(1)} µs` : `${figures(us / 1e3)} ms`);

function scaledText(amount, unit) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(amount) / 3)));
  return `${figures(amount / 1000 ** power)} ${["", "K", "M", "G", "T"][power]}${unit}`;
}
const bytesText = (bytes) => scaledText(bytes, "B");

// The end of a path tells more than its start.
const shortened = (text, most) => (text.length <= most ? text : `…${text.slice(1 - most)}`);
