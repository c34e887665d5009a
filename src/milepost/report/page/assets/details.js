// What the best checkpoint gets right and wrong: a confusion matrix, or AP by class, and sample pictures.

const MOST_NUMBERED_CLASSES = 16;
const MOST_CONFUSIONS = 15;
const BAR_PIXELS = 26;

const longestLabel = () => (innerWidth < 640 ? 10 : 20);

function confusionCard({ labels, counts }) {
  const shares = counts.map((row) => row.map((count) => count / (total(row) || 1)));
  const said = (truth, guess) =>
    `${plain(labels[truth])} taken for ${plain(labels[guess])}<br>` +
    `${counted(counts[truth][guess], "example")}, ${(100 * shares[truth][guess]).toFixed(1)}% of the class`;
  const trace = {
    type: "heatmap",
    z: shares.map((row) => row.map(Math.sqrt)), // Mistakes are rare, and would not show on a linear scale.
    zmin: 0,
    zmax: 1,
    colorscale: [[0, themed("page")], [1, themed("heat")]],
    showscale: false,
    xgap: 1,
    ygap: 1,
    text: counts.map((row) => row.map((count) => (count ? String(count) : ""))),
    texttemplate: labels.length <= MOST_NUMBERED_CLASSES ? "%{text}" : "",
    textfont: { size: innerWidth < 640 ? 9 : 11 },
    customdata: counts.map((row, truth) => row.map((_, guess) => said(truth, guess))),
    hovertemplate: "%{customdata}<extra></extra>",
  };
  const layout = {
    xaxis: labelAxis(labels, longestLabel(), { title: { text: "predicted", standoff: 8 } }),
    yaxis: labelAxis(labels, longestLabel(), { title: { text: "true", standoff: 8 }, autorange: "reversed" }),
  };
  const height = Math.min(Math.max(240, 70 + 32 * labels.length), Math.max(700, 100 + 13 * labels.length));
  return card("Confusion matrix", chart("confusion", "Confusion matrix", height, [trace], layout));
}

/** `bars` are `[label, value]`, from the top. */
function barCard(key, title, bars, shown, longest, range) {
  const trace = {
    type: "bar",
    orientation: "h",
    x: bars.map(([, value]) => value ?? 0),
    y: bars.map((_, at) => at),
    text: bars.map(([, value]) => shown(value)),
    textposition: "outside",
    cliponaxis: false,
    marker: { color: paletteColor(0), cornerradius: 3 },
    customdata: bars.map(([label]) => plain(label, 120)),
    hovertemplate: "%{customdata}: %{text}<extra></extra>",
  };
  const layout = {
    margin: { l: 8, r: 48, t: 4, b: 4 },
    bargap: 0.3,
    xaxis: axis({ range, fixedrange: true, showticklabels: false, showgrid: false }),
    yaxis: labelAxis(bars.map(([label]) => label), longest, { range: [bars.length - 0.5, -0.5] }),
  };
  return card(title, h("div.scrolling.tall", { id: key }, chart(key, title, 16 + BAR_PIXELS * bars.length, [trace], layout)));
}

function mistakesCard({ confusion, confusions }) {
  const { labels, counts } = confusion ?? { counts: [] };
  const cells = counts.flatMap((row, truth) => row.flatMap((count, guess) => (truth === guess ? [] : [[labels[truth], labels[guess], count]])));
  const worst = (confusions ?? cells).filter(([, , count]) => count > 0).sort((a, b) => b[2] - a[2]);
  const bars = worst.slice(0, MOST_CONFUSIONS).map(([truth, guess, count]) => [`${truth} → ${guess}`, count]);
  return bars.length > 0 && barCard("mistakes", "Commonest mistakes, true → predicted", bars, whole, 2 * longestLabel());
}

function classesCard(classes) {
  const bars = Object.entries(classes).sort(([, a], [, b]) => (b ?? -1) - (a ?? -1));
  return barCard("classes", "AP by class", bars, (ap) => (ap == null ? "no boxes" : ap.toFixed(3)), longestLabel(), [0, 1]);
}

function picturesCard(pictures) {
  const figures = pictures.map(({ name, source, width, height }) =>
    h("figure", h("img", { src: source, alt: name, width, height }), h("figcaption", name)),
  );
  return h("div.card.wide", h("header", h("h3", "Samples")), h("div.pictures", figures));
}

function detailsSection({ featured, rows, pictures }) {
  if (!featured) return null;
  const { details, step, examples } = featured;
  const cards = [
    details.confusion && confusionCard(details.confusion),
    mistakesCard(details),
    details.classes && classesCard(details.classes),
  ].filter(Boolean);
  if (!cards.length && !pictures.length) return null;
  const title = `The ${rows.some((row) => row.best && row.step === step) ? "best" : "latest"} checkpoint`;
  const about = aside(`step ${whole(step)}, on ${counted(examples, "example")}`);
  return section("details", title, about, h(`div.grid.of-${cards.length}`, cards, pictures.length > 0 && picturesCard(pictures)));
}
