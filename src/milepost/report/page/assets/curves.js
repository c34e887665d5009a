// A chart for each metric, with a line for each run and source.

const CHARTS_AT_FIRST = 6;
const MOST_MARKERS = 60;
const MOST_RESTART_LINES = 40;
const DASHES = ["solid", "dash", "dashdot", "longdash"];

/** One run's lines differ by colour. Several runs take the colours, and their sources then differ by dash. */
function linesByMetric(runs) {
  const lines = new Map();
  const add = (line) => lines.set(line.metric, [...(lines.get(line.metric) ?? []), line]);
  const several = runs.length > 1;
  const named = (run, source) => (several ? `${run.name} · ${source}` : source);
  runs.forEach((run, runAt) =>
    run.evaluations.forEach((evaluation, at) => {
      const best = evaluation.rows.find((row) => row.best);
      const style = { color: paletteColor(several ? runAt : at), dash: several ? DASHES[at % DASHES.length] : "solid" };
      evaluation.curves.forEach((curve, column) => {
        const star = best && { x: best.step, y: best.values?.[column] };
        add({ ...curve, ...style, name: named(run, evaluation.name), evaluated: true, star });
      });
    }),
  );
  runs.forEach((run, runAt) =>
    run.curves.forEach((curve) => {
      const beside = lines.get(curve.metric)?.[0].evaluated;
      const color = several ? paletteColor(runAt) : themed("training");
      add({ ...curve, color, dash: several && beside ? "dot" : "solid", name: named(run, "train") });
    }),
  );
  const goals = runs.flatMap((run) => run.evaluations.map(({ goal }) => goal));
  const rank = ([metric]) => (goals.includes(metric) ? 0 : metric === "loss" ? 1 : metric.includes("/") ? 3 : 2);
  return [...lines].sort((a, b) => rank(a) - rank(b));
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

function lineTrace(line) {
  const band = (at) => (line.low?.[at] == null ? "" : ` (${interval([line.low[at], line.high[at]])})`);
  const lone = (at) => line.y[at - 1] == null && line.y[at + 1] == null;
  const dotted = line.evaluated && line.x.length <= MOST_MARKERS;
  const marked = dotted || line.y.some((value, at) => value != null && lone(at));
  const bars = line.low &&
    line.x.length === 1 && { array: [line.high[0] - line.y[0]], arrayminus: [line.y[0] - line.low[0]] };
  return {
    x: line.x,
    y: line.y,
    text: line.y.map((value, at) => `${number(value)}${band(at)}`),
    name: plain(line.name),
    mode: marked ? "lines+markers" : "lines",
    line: { color: line.color, dash: line.dash, width: line.evaluated && line.per === 1 ? 2 : 1.5 },
    marker: { size: 5 },
    error_y: bars ? { ...bars, thickness: 1 } : { visible: false },
    hovertemplate: "%{fullData.name}: %{text}<extra></extra>",
  };
}

function starTrace({ star, color }) {
  const marker = { symbol: "star", size: 14, color, line: { color: themed("card"), width: 1 } };
  return { x: [star.x], y: [star.y], mode: "markers", marker, hoverinfo: "skip", cliponaxis: false };
}

function restartLines(runs) {
  const steps = runs.length > 1 ? [] : [...new Set(runs[0].attempts.slice(1).map((attempt) => attempt.first_step))];
  const line = { color: themed("wary"), width: 1, dash: "dot" };
  return steps
    .slice(-MOST_RESTART_LINES)
    .map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line }));
}

function curveCard(runs, metric, lines, span) {
  const scale = `log-${metric}`;
  const backFirst = [...lines].reverse();
  const traces = [
    ...backFirst.filter((line) => line.low).map(bandTrace),
    ...backFirst.map(lineTrace),
    ...lines.filter((line) => line.star?.y != null).map(starTrace),
  ];
  const layout = {
    hovermode: "x unified",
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
  return h(
    "div.card",
    h("header", h("h3", metric), toggle(scale, "log")),
    chart(`curve-${metric}`, `${metric} by step`, lines[0].evaluated ? 230 : 150, traces, layout),
    (lines[0].evaluated || runs.length > 1 || lines[0].per > 1) && h("div.legend", legend),
  );
}

function curvesSection(runs, id, title, metrics, hint, leftOut) {
  if (!metrics.length) return null;
  const shown = chosen(`all-${id}`, false) ? metrics : metrics.slice(0, CHARTS_AT_FIRST);
  const more = metrics.length > CHARTS_AT_FIRST && toggle(`all-${id}`, `All ${metrics.length} charts`);
  const ends = metrics.flatMap(([, lines]) => lines.flatMap(({ x }) => [x[0], x.at(-1)]));
  const span = [Math.min(...ends), Math.max(...ends)];
  const cards = shown.map(([metric, lines]) => curveCard(runs, metric, lines, span));
  const rest = leftOut > 0 && ` ${whole(leftOut)} more are left out, and are in TensorBoard.`;
  return section(id, title, more, h(`div.grid.of-${Math.min(cards.length, 5)}`, cards), aside(hint, rest));
}

function curveSections(runs) {
  const metrics = linesByMetric(runs);
  const evaluated = metrics.filter(([, lines]) => lines[0].evaluated);
  const trained = metrics.filter(([, lines]) => !lines[0].evaluated);
  const has = (group, test) => group.some(([, lines]) => lines.some(test));
  const hints = (group) => [
    "By step. ",
    has(group, (line) => line.star) && "A star marks the best checkpoint. ",
    has(group, (line) => line.low && line.per === 1) && "Bands are 95% confidence intervals. ",
    has(group, (line) => line.per > 1) && "Around means, a band spans all their values and intervals. ",
    restartLines(runs).length > 0 && "Dotted uprights mark restarts. ",
    "Drag to zoom, and double-click to go back.",
  ];
  const metricsLeftOut = total(runs.flatMap((run) => run.evaluations.map((item) => item.metrics_left_out)));
  return [
    curvesSection(runs, "evaluation", "Evaluation", evaluated, hints(evaluated), metricsLeftOut),
    curvesSection(runs, "training", "Training", trained, hints(trained), total(runs.map((run) => run.curves_left_out))),
  ];
}
