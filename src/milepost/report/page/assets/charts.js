// Plotly: the theme, and charts that keep their zoom while the page is drawn again around them.

const PALETTE_SIZE = 12;
const themeValues = new Map(); // Asking the browser for each of a thousand lines would be slow.

function themed(name) {
  const key = `${document.documentElement.dataset.theme} ${name}`;
  const read = () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  return themeValues.get(key) ?? themeValues.set(key, read()).get(key);
}

const paletteColor = (index) => themed(`series-${index % PALETTE_SIZE}`);

function faded(color, alpha) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16));
  return `rgba(${red}, ${green}, ${blue}, ${alpha})`;
}

/** Plotly reads tags, links and entities in every string. Each one from a user goes through here. */
function plain(text, longest = 60) {
  const letters = [...String(text)];
  const short = letters.length > longest ? `${letters.slice(0, longest - 1).join("")}…` : letters.join("");
  return short.replace(/[&<>$%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
}

function axis(more) {
  const line = themed("line");
  return { gridcolor: line, linecolor: line, zeroline: false, automargin: true, ticklabelstandoff: 4, ...more };
}

/** Labels of about `longest` letters, which differ wherever the whole ones do. */
function shortened(labels, longest) {
  const spelt = labels.map((label) => [...String(label)]);
  const different = (texts) => new Set(texts).size;
  const startsDiffer = different(spelt.map((letters) => letters.slice(0, 6).join(""))) === different(labels);
  for (let length = longest; ; length += 4) {
    for (const head of [...(startsDiffer ? [length - 1] : []), Math.floor(length / 4), length >> 1, length - 1]) {
      const cut = (letters) => [...letters.slice(0, head), "…", ...letters.slice(letters.length - length + head + 1)];
      const texts = spelt.map((letters) => (letters.length > length ? cut(letters) : letters).join(""));
      if (different(texts) === different(labels.map(String))) return texts;
    }
  }
}

/** An axis of users' labels. It counts positions, since labels may repeat or look like numbers or dates. */
function labelAxis(labels, longest, more) {
  const ticktext = shortened(labels, longest).map((label) => plain(label, Infinity));
  const ticks = { tickvals: labels.map((_, at) => at), ticktext, ticklabeloverflow: "allow" };
  return axis({ ...ticks, showgrid: false, fixedrange: true, ...more });
}

const figures = new Map();

/** The element for a chart, which `drawCharts` fills once it has its place on the page. */
function chart(key, label, height, traces, layout) {
  const entry = { label, height };
  figures.set(key, entry);
  entry.figure = {
    data: traces,
    config: { displayModeBar: false, showTips: false },
    layout: {
      height,
      margin: { l: 8, r: 12, t: 8, b: 8 },
      paper_bgcolor: "rgba(0, 0, 0, 0)",
      plot_bgcolor: "rgba(0, 0, 0, 0)",
      font: { family: themed("font"), size: 11, color: themed("muted") },
      hoverlabel: { bgcolor: themed("card"), bordercolor: themed("line"), font: { color: themed("text"), size: 12 } },
      showlegend: false,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger must still scroll the page.
      uirevision: layout.yaxis.type ?? "kept",
      ...layout,
    },
  };
  return h("div.chart", { key, foreign: true, role: "img" });
}

const resized = new ResizeObserver(() => requestAnimationFrame(drawCharts));
const onPage = new Set();

function drawCharts() {
  for (const element of onPage) {
    if (element.isConnected) continue;
    onPage.delete(element);
    resized.unobserve(element);
    Plotly.purge(element);
  }
  const elements = [...document.querySelectorAll(".chart")];
  for (const element of elements) {
    const { label, height } = figures.get(element.key);
    Object.assign(element, { ariaLabel: label }).style.height = `${height}px`;
  }
  for (const [element, width] of elements.map((element) => [element, element.clientWidth])) {
    const { figure } = figures.get(element.key);
    figure.layout.width = width;
    const text = JSON.stringify(figure);
    if (text !== element.drawn) Plotly.react(element, JSON.parse(text)); // A copy, as Plotly writes to it.
    element.drawn = text;
    if (onPage.has(element)) continue;
    onPage.add(element);
    resized.observe(element);
    element.on("plotly_click", ({ points: [point] }) => {
      const run = point.data.meta?.runs?.[point.pointNumber] ?? point.data.meta?.run;
      if (run) choose("run", run);
    });
  }
}
