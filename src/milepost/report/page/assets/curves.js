// A chart for each metric, with a line for each run and source.

const CHARTS_AT_FIRST = 6;
const MOST_MARKERS = 60;
const MOST_RESTART_LINES = 40;
const MOST_BANDS = 3;
const DASHES = ["solid", "dash", "dashdot", "longdash"];

/** One run's lines differ by colour. Several runs take the colours, and their evaluations then differ by dash. */
function linesByChart(runs, looks) {
  const [evaluated, trained] = [new Map(), new Map()];
  const add = (charts, line) => {
    if (!line.y.some((value) => value != null)) return;
    if (!charts.has(line.metric)) charts.set(line.metric, []);
    charts.get(line.metric).push(line);
  };
  const several = runs.length > 1;
  const names = [...new Set(runs.flatMap((run) => run.evaluations.map(({ name }) => name)))];
  const styled = (run, source, color) => ({
    ...(several ? looks.get(run.path) : { color, leading: true, open: true }),
    name: several ? `${run.name} · ${source}` : source,
    run: run.path,
  });
  for (const run of runs)
    run.evaluations.forEach((evaluation, at) => {
      const best = evaluation.rows.find((row) => row.best);
      const mismatches = evaluation.rows.filter((row) => row.proof === "mismatch" && row.values);
      const dash = several ? DASHES[names.indexOf(evaluation.name) % DASHES.length] : "solid";
      evaluation.curves.forEach((curve, column) => {
        const point = (row) => ({ x: row.step, y: row.values?.[column] });
        const marks = { star: best && point(best), crosses: mismatches.map(point), evaluated: true, dash };
        add(evaluated, { ...curve, ...marks, ...styled(run, evaluation.name, paletteColor(at)) });
      });
    });
  for (const run of runs)
    for (const curve of run.curves) {
      const line = { ...curve, dash: "solid", ...styled(run, "train", themed("training")) };
      add(!several && evaluated.has(curve.metric) ? evaluated : trained, line);
    }
  const goals = runs.flatMap((run) => run.evaluations.map(({ goal }) => goal));
  const rank = ([metric]) => (goals.includes(metric) ? 0 : metric === "loss" ? 1 : metric.includes("/") ? 3 : 2);
  return [evaluated, trained].map((charts) => [...charts].sort((a, b) => rank(a) - rank(b)));
}

/** A shape for each stretch without a gap. */
function bandTrace(line) {
  const stretches = [[]];
  line.x.forEach((_, at) => (line.low[at] == null ? stretches.push([]) : stretches.at(-1).push(at)));
  const around = (there, back) =>
    stretches.flatMap((places) => [...places.map((at) => there[at]), ...places.map((at) => back[at]).reverse(), null]);
  const fill = { fill: "toself", fillcolor: faded(line.color, 0.16), line: { width: 0 } };
  return { x: around(line.x, line.x), y: around(line.high, line.low), mode: "lines", hoverinfo: "skip", ...fill };
}

function lineTrace(line, several) {
  const band = (at) => (line.low?.[at] == null ? "" : ` (${interval([line.low[at], line.high[at]])})`);
  const lone = (at) => line.y[at - 1] == null && line.y[at + 1] == null;
  const dotted = line.evaluated && line.x.length <= MOST_MARKERS;
  const marked = dotted || line.y.some((value, at) => value != null && lone(at));
  const bars = line.low &&
    line.open &&
    line.x.length === 1 && { array: [line.high[0] - line.y[0]], arrayminus: [line.y[0] - line.low[0]] };
  const width = several && line.open ? 3.5 : line.evaluated && line.per === 1 && !several ? 2 : 1.5;
  return {
    x: line.x,
    y: line.y,
    text: line.y.map((value, at) => `${number(value)}${band(at)}`),
    name: plain(line.name),
    mode: marked ? "lines+markers" : "lines",
    line: { color: line.color, dash: line.dash, width },
    marker: { size: several && line.open ? 7 : 5 },
    meta: { run: line.run },
    error_y: bars ? { ...bars, thickness: 1 } : { visible: false },
    hovertemplate: `%{fullData.name}: %{text}${several ? " at step %{x}" : ""}<extra></extra>`,
  };
}

/** The runs beyond the leading ones, as one grey trace. A trace for each of 200 would take seconds to draw. */
function crowdTrace(lines) {
  const each = (values) => lines.flatMap((line) => [...values(line), null]);
  const color = faded(themed("training"), lines.length > 50 ? 0.2 : 0.45);
  return {
    x: each((line) => line.x),
    y: each((line) => line.y),
    text: each((line) => line.x.map(() => plain(line.name))),
    meta: { runs: each((line) => line.x.map(() => line.run)) },
    mode: "lines+markers",
    marker: { color, size: each((line) => line.x.map(() => (line.x.length > 1 ? 0 : 4))), line: { width: 0 } },
    line: { color, width: 1 },
    hovertemplate: "%{text}: %{y:.4g} at step %{x}<extra></extra>",
    ...(lines.every((line) => line.x.length > 1) && { mode: "lines" }),
  };
}

function crossTrace(crosses) {
  const marker = { symbol: "x", size: 11, color: themed("bad") };
  const [x, y] = ["x", "y"].map((axis) => crosses.map((point) => point[axis]));
  return { x, y, mode: "markers", marker, hovertemplate: "mismatch: not the model that was trained<extra></extra>" };
}

function starTrace({ star, color }) {
  const marker = { symbol: "star", size: 14, color, line: { color: themed("card"), width: 1 } };
  return { x: [star.x], y: [star.y], mode: "markers", marker, hoverinfo: "skip", cliponaxis: false };
}

function restartLines(runs) {
  const steps = runs.length > 1 ? [] : [...new Set(runs[0].attempts.slice(1).map((attempt) => attempt.first_step))];
  const changed = (x) => runs[0].changes.some(({ step }) => step === x);
  const line = (x) => ({ color: themed("wary"), width: changed(x) ? 2 : 1, dash: changed(x) ? "dash" : "dot" });
  return steps
    .slice(-MOST_RESTART_LINES)
    .map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: line(x) }));
}

function curveCard(runs, id, metric, all, span) {
  const [scale, several] = [`log-${id}-${metric}`, runs.length > 1];
  const visible = all.filter((line) => !line.hidden);
  const [lines, crowd] = [visible.filter((line) => line.leading), visible.filter((line) => !line.leading)];
  const backFirst = [...lines].reverse().sort((a, b) => a.open - b.open);
  const crosses = visible.flatMap((line) => line.crosses ?? []);
  const traces = [
    ...(crowd.length ? [crowdTrace(crowd)] : []),
    ...backFirst.filter((line) => line.low && (line.open || runs.length <= MOST_BANDS)).map(bandTrace),
    ...backFirst.map((line) => lineTrace(line, several)),
    ...lines.filter((line) => line.star?.y != null && (line.open || runs.length <= MOST_BANDS)).map(starTrace),
    ...(crosses.length ? [crossTrace(crosses)] : []),
  ];
  const layout = {
    hovermode: runs.length > MOST_BANDS ? "closest" : "x unified",
    xaxis: axis({
      showgrid: false,
      showline: true,
      autorangeoptions: { include: span },
      hoverformat: ",d",
      tickangle: 0,
      spikecolor: themed("muted"),
      spikethickness: -1,
    }),
    yaxis: axis({ type: chosen(scale, false) ? "log" : "linear", exponentformat: "e", minexponent: 4 }),
    shapes: restartLines(runs),
  };
  const legend = lines.map((line) =>
    h(
      "span",
      h(`span.stroke.${line.dash}`, { style: `color: ${line.color}` }),
      line.name,
      line.per > 1 && ` (means of ${whole(line.per)})`,
    ),
  );
  const label = `${id === "training" && metric === "loss" ? "training " : ""}${metric} by step`;
  return h(
    "div.card",
    { key: metric },
    h("header", h("h3", metric), toggle(scale, "log")),
    chart(`${id}-${metric}`, label, id === "evaluation" ? (several ? 280 : 230) : several ? 200 : 150, traces, layout),
    !several && (id === "evaluation" || all[0].per > 1) && h("div.legend", legend),
  );
}

/** For several runs, one legend serves a section's charts. */
function runLegend(runs, looks, metrics) {
  const leading = runs.filter((run) => looks.get(run.path).leading && !looks.get(run.path).hidden);
  const entries = leading
    .sort((a, b) => looks.get(a.path).place - looks.get(b.path).place)
    .map(({ path, name }) => {
      const { color, open } = looks.get(path);
      return h("button", { ariaPressed: String(open), onclick: () => choose("run", path) }, swatch(color), name);
    });
  const sources = new Map(metrics.flatMap(([, lines]) => lines.map((line) => [line.name.split(" · ").at(-1), line.dash])));
  const others = runs.filter((run) => !looks.get(run.path).leading && !looks.get(run.path).hidden).length;
  return h(
    "div.legend.runs",
    entries,
    others > 0 && h("span", swatch(themed("training")), `${counted(others, "other")} in grey`),
    sources.size > 1 && [...sources].map(([name, dash]) => h("span", h(`span.stroke.${dash}`), name)),
  );
}

function curvesSection(runs, looks, id, title, metrics, leftOut) {
  if (!metrics.length) return null;
  const atFirst = runs.length > MOST_BANDS ? 2 : CHARTS_AT_FIRST;
  const shown = chosen(`all-${id}`, false) ? metrics : metrics.slice(0, atFirst);
  const more = metrics.length > atFirst && toggle(`all-${id}`, `All ${metrics.length} charts`);
  const lines = metrics.flatMap(([, own]) => own);
  const span = lines.reduce(([low, high], { x }) => [Math.min(low, x[0]), Math.max(high, x.at(-1))], [Infinity, 0]);
  const cards = shown.map(([metric, own]) => curveCard(runs, id, metric, own, span));
  const hints = aside(
    "By step. ",
    lines.some((line) => line.star) && "A star marks the best checkpoint. ",
    lines.some((line) => line.crosses?.length) && "A red cross is not the model that was trained. ",
    lines.some((line) => line.low && line.per === 1) && "Bands are 95% confidence intervals. ",
    lines.some((line) => line.per > 1) && "Around means, a band spans all their values and intervals. ",
    restartLines(runs).length > 0 && "Dotted uprights mark restarts. ",
    runs.length === 1 && runs[0].changes.length > 0 && "Dashed ones mark changed settings. ",
    runs.length > 1 && "The open run is bold: click a line or a name to open another. ",
    "Drag to zoom, and double-click to go back.",
    leftOut > 0 && ` ${whole(leftOut)} more are left out, and are in TensorBoard.`,
  );
  const grid = h(`div.grid.of-${Math.min(cards.length, 5)}`, { key: "grid" }, cards);
  return section(id, title, more, grid, runs.length > 1 && runLegend(runs, looks, metrics), hints);
}

function curveSections(runs, looks) {
  const [evaluated, trained] = linesByChart(runs, looks);
  const metricsLeftOut = total(runs.flatMap((run) => run.evaluations.map((item) => item.metrics_left_out)));
  return [
    curvesSection(runs, looks, "evaluation", "Evaluation", evaluated, metricsLeftOut),
    curvesSection(runs, looks, "training", "Training", trained, total(runs.map((run) => run.curves_left_out))),
  ];
}
