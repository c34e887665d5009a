// Plotly: the theme, and charts that keep their zoom while the page is drawn again around them.

const PALETTE_SIZE = 8;
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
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

/** An axis of users' labels. It counts positions, since labels may repeat or look like numbers or dates. */
function labelAxis(labels, longest, more) {
  const ticks = { tickvals: labels.map((_, at) => at), ticktext: labels.map((label) => plain(label, longest)) };
  return axis({ ...ticks, showgrid: false, fixedrange: true, ...more });
}

const charts = new Map();

/** The element for a chart, which `drawCharts` fills once it has its place on the page. */
function chart(key, label, height, traces, layout) {
  if (!charts.has(key)) {
    charts.set(key, { element: h("div.chart", { role: "img" }) });
    resized.observe(charts.get(key).element);
  }
  const entry = charts.get(key);
  entry.element.ariaLabel = label;
  entry.element.style.height = `${height}px`;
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
  return entry.element;
}

const resized = new ResizeObserver(() => requestAnimationFrame(drawCharts));

function drawCharts() {
  for (const entry of charts.values()) {
    if (!entry.element.isConnected) continue;
    entry.figure.layout.width = entry.element.clientWidth;
    const figure = JSON.stringify(entry.figure);
    if (figure !== entry.drawn) Plotly.react(entry.element, JSON.parse(figure)); // A copy, as Plotly writes to it.
    entry.drawn = figure;
  }
}
