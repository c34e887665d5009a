// Elements and wording. Every string becomes a text node, so nothing that a user wrote is ever parsed as HTML.

/** What the reader has chosen. It outlives each drawing of the page. */
const choices = new Map();
const chosen = (key, otherwise) => (choices.has(key) ? choices.get(key) : otherwise);

function choose(key, value) {
  choices.set(key, value);
  draw();
}

/** `h("td.number", {title: "…"}, children…)`. The properties are optional, and children that are no content are dropped. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const section = (id, title, controls, ...body) => h("section", { id }, h("header", h("h2", title), controls), body);
const card = (title, ...body) => h("div.card", h("header", h("h3", title)), body);
const aside = (...text) => h("p.aside", text);
const swatch = (color) => h("span.swatch", { style: `background: ${color}` });
const scrolling = (id, content) => h("div.scrolling", { id }, content);

function table(id, head, rows) {
  return scrolling(id, h("table", h("thead", h("tr", head)), h("tbody", rows)));
}

const TONES = new Map([
  ...["finished", "proved", "best"].map((word) => [word, "good"]),
  ...["failed", "killed", "mismatch", "damaged"].map((word) => [word, "bad"]),
  ...["interrupted", "waiting", "deferred", "partial", "not proved"].map((word) => [word, "wary"]),
  ...["running", "tied"].map((word) => [word, "lively"]),
]);
const badge = (word, title = "") => h(`span.badge.${TONES.get(word) ?? ""}`, { title }, word);

/** One of several buttons. Returns the chosen index, and the buttons if there is a choice to make. */
function picker(key, labels) {
  const index = Math.min(chosen(key, 0), labels.length - 1);
  const buttons = labels.map((label, at) =>
    h("button", { id: `${key}-${at}`, ariaPressed: String(at === index), onclick: () => choose(key, at) }, label),
  );
  return [index, labels.length > 1 && h("div.picker", buttons)];
}

function toggle(key, label) {
  const on = chosen(key, false);
  return h("button", { id: key, ariaPressed: String(on), onclick: () => choose(key, !on) }, label);
}

const whole = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size < 1e-4 && size > 0)) return value.toExponential(2);
  return size >= 1000 ? whole(Math.round(value)) : value.toPrecision(4);
}

const interval = (ends) => `${number(ends[0])} to ${number(ends[1])}`;

function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const rounded = Math.round(seconds);
  const minutes = Math.floor(rounded / 60);
  return minutes < 60 ? `${minutes} min ${rounded % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
