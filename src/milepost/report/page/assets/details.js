// What the best checkpoint gets right and wrong: its confusions, or AP by class, and sample pictures or answers.

const MOST_NUMBERED_CLASSES = 16;
const MOST_CONFUSIONS = 20;
const BAR_PIXELS = 32;
const LEAST_CELL_PIXELS = 15;
const LETTER_PIXELS = 7;

const longestLabel = () => (innerWidth < 640 ? 14 : 20);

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
    colorscale: [
      [0, themed("page")],
      [1, themed("heat")],
    ],
    showscale: false,
    xgap: 1,
    ygap: 1,
    text: counts.map((row) => row.map((count) => (count ? String(count) : ""))),
    texttemplate: labels.length <= MOST_NUMBERED_CLASSES ? "%{text}" : "",
    textfont: { size: innerWidth < 640 ? 9 : 11 },
    customdata: counts.map((row, truth) => row.map((_, guess) => said(truth, guess))),
    hovertemplate: "%{customdata}<extra></extra>",
  };
  // Every class keeps room for its label, and the card scrolls if that takes more than there is.
  const label = LETTER_PIXELS * Math.max(...shortened(labels, longestLabel()).map((text) => text.length));
  const tickangle = labels.length * label < Math.min(innerWidth - 150, 400) ? 0 : -90;
  const layout = {
    xaxis: labelAxis(labels, longestLabel(), { title: { text: "predicted", standoff: 8 }, tickangle }),
    yaxis: labelAxis(labels, longestLabel(), { title: { text: "true", standoff: 8 }, autorange: "reversed" }),
  };
  const cells = Math.max(Math.min(32 * labels.length, 560), LEAST_CELL_PIXELS * labels.length, 170);
  const drawn = chart("confusion", "Confusion matrix", cells + 70 + (tickangle ? label : 0), [trace], layout);
  const room = h("div", { style: `min-width: ${label + 50 + LEAST_CELL_PIXELS * labels.length}px` }, drawn);
  const wide = labels.length > 24 ? "wide" : "";
  return h(`div.card.${wide}`, h("header", h("h3", "Confusion matrix")), scrolling("confusion", room));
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
    bargap: 0.4,
    xaxis: axis({ range, fixedrange: true, showticklabels: false, showgrid: false }),
    yaxis: labelAxis(
      bars.map(([label]) => label),
      longest,
      { range: [bars.length - 0.5, -0.5] },
    ),
  };
  return card(
    title,
    h("div.scrolling.tall", { id: key }, chart(key, title, 16 + BAR_PIXELS * bars.length, [trace], layout)),
  );
}

/** Bars from 0 to 1, the worst first. */
function sharesCard(key, title, bars, missing) {
  const ranked = [...bars].sort(([, a], [, b]) => (a ?? 2) - (b ?? 2));
  return barCard(key, title, ranked, (share) => share?.toFixed(3) ?? missing, longestLabel(), [0, 1]);
}

function recallCard({ labels, counts }) {
  const bars = counts.map((row, at) => [labels[at], total(row) ? row[at] / total(row) : null]);
  return sharesCard("recall", "Recall by class", bars, "no examples");
}

function mistakesCard(confusions) {
  const worst = [...confusions].sort((a, b) => b[2] - a[2]).slice(0, MOST_CONFUSIONS);
  const bars = worst.map(([truth, guess, count]) => [`${truth} → ${guess}`, count]);
  return barCard("mistakes", "Commonest mistakes, true → predicted", bars, whole, 2 * longestLabel());
}

/** Over the whole window, and scrolling where that is smaller than the picture. A click or Escape ends it. */
function enlarge({ name, source, width }) {
  const picture = h("img", { src: source, alt: name, style: `width: max(100%, ${width}px)` });
  const dialog = h("dialog", { onclick: () => dialog.close(), onclose: () => dialog.remove() }, picture);
  document.body.append(dialog);
  dialog.showModal();
}

function picturesCard(pictures, detections) {
  const figures = pictures.map((picture) => {
    const { name, source, width, height } = picture;
    const image = h("img", { src: source, alt: name, width, height });
    return h("figure", h("button", { title: "Enlarge", onclick: () => enlarge(picture) }, image), h("figcaption", name));
  });
  return h(
    "div.card.wide",
    h("header", h("h3", "Samples"), detections && aside("Detections on the left, and the truth on the right")),
    h("div.pictures", figures),
  );
}

function answersCard(answers) {
  const keys = ["prompt", "answer", "reference"];
  const head = ["Prompt", "The model's answer", "A reference"].map((title) => h("th", title));
  const rows = answers.map((sample) => h("tr", keys.map((key) => h("td", sample[key]))));
  return h("div.card.wide", h("header", h("h3", "Sample answers")), table("answers", head, rows));
}

function detailsSection({ task }, { featured, rows, pictures }) {
  if (!featured) return null;
  const { details, step, examples } = featured;
  const cards = [
    details.confusion && confusionCard(details.confusion),
    details.confusion && recallCard(details.confusion),
    details.confusions?.length && mistakesCard(details.confusions),
    details.classes && sharesCard("classes", "AP by class", Object.entries(details.classes), "no boxes"),
  ].filter(Boolean);
  const samples = [
    pictures.length > 0 && picturesCard(pictures, task === "Detection"),
    details.answers?.length && answersCard(details.answers),
  ].filter(Boolean);
  if (!cards.length && !samples.length) return null;
  const title = `The ${rows.some((row) => row.best && row.step === step) ? "best" : "latest"} checkpoint`;
  const about = aside(`step ${whole(step)}, on ${counted(examples, "example")}`);
  return section("details", title, about, h(`div.grid.of-${cards.filter((item) => !item.matches(".wide")).length}`, cards, samples));
}
