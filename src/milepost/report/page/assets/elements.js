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
  element.given = children[0]?.constructor === Object ? children.shift() : {};
  Object.assign(element, element.given);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Make `old` like `next`, keeping each node that can stay, and with it the focus, a selection and any scrolling. */
function update(old, next) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== next.data) old.data = next.data;
    return;
  }
  for (const name in old.given) if (name.startsWith("on") && !(name in next.given)) old[name] = null;
  for (const name in next.given) if (name.startsWith("on") || name === "checked") old[name] = next.given[name];
  old.given = next.given;
  if (old.given.foreign) return; // Plotly has its attributes and its children.
  for (const { name } of [...old.attributes]) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const kind = (node) => `${node.nodeName} ${node.given?.key ?? node.id ?? ""}`;
  const spare = new Map();
  for (const node of old.childNodes) spare.set(kind(node), [...(spare.get(kind(node)) ?? []), node]);
  const pairs = [...next.childNodes].map((node) => [spare.get(kind(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let place = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) update(kept, node);
    if (kept && kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? node, place);
  }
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
  ...["failed", "killed", "mismatch", "damaged", "finished, with problems"].map((word) => [word, "bad"]),
  ...["interrupted", "waiting", "deferred", "partial", "not proved", "other examples"].map((word) => [word, "wary"]),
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

/** A column's heading, which sorts by it. `order` is `{column, descending}`, and is chosen under `key`. */
function sortingHeading(key, order, label, column, kind = "number", descendingFirst = true) {
  const current = order.column === column;
  const onclick = () => choose(key, { column, descending: current ? !order.descending : descendingFirst });
  const ariaSort = current ? (order.descending ? "descending" : "ascending") : "none";
  return h(`th.${kind}`, { ariaSort }, h("button", { id: `${key.split("-")[0]}-${column}`, onclick }, label));
}

/** Rows without a value come last either way. */
function sorted(rows, value, descending) {
  const before = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : `${a}`.localeCompare(b));
  const ranked = rows
    .filter((row) => value(row) != null)
    .sort((a, b) => (descending ? -1 : 1) * before(value(a), value(b)));
  return [...ranked, ...rows.filter((row) => value(row) == null)];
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
