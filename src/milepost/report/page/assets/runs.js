// Whole runs: their summaries, restarts, time and settings.

const SPENDING = [
  ["step", "Step"],
  ["data", "Data"],
  ["save", "Save"],
  ["evaluation", "Evaluation"],
  ["other", "Other"],
];
const LATEST_ATTEMPTS = 10;

const secondsOn = (run, what) => total(run.attempts.map((attempt) => attempt.seconds[what] ?? 0));
const trainingSeconds = (run) => total(SPENDING.map(([what]) => secondsOn(run, what)));
const trainingTime = (run) =>
  (run.attempts.some(({ outcome }) => outcome === "killed") ? "≥ " : "") + duration(trainingSeconds(run));
const runLabel = (run, at) => [swatch(paletteColor(at)), run.name];
const stopReason = (run) => run.why ?? run.attempts.at(-1)?.detail ?? "";
const restarts = (run) => (run.attempts.length > 1 ? counted(run.attempts.length - 1, "restart") : "no restart");

/** The best checkpoint, by its deciding metric, which is the first. */
function bestOf({ rows, metrics }) {
  const row = rows.find((item) => item.best);
  if (!row?.values?.length) return null;
  const tied = rows.filter((item) => item.tied).length;
  const where = `step ${whole(row.step)}${tied ? `, tied with ${counted(tied, "other")}` : ""}`;
  return { metric: metrics[0], value: number(row.values[0]), ends: row.intervals?.[0], where };
}

/** Such as "40 scored" and "38 proved, 2 no probe, 1 failed". */
function tally(run) {
  const rows = run.evaluations.flatMap((evaluation) => evaluation.rows);
  const counts = new Map();
  for (const row of rows) {
    const word = row.proof ?? row.state;
    if (word && word !== "unproved") counts.set(word, (counts.get(word) ?? 0) + 1);
  }
  const words = [...counts].map(([word, count], at) => [
    at > 0 && ", ",
    h(`span.${TONES.get(word) === "bad" ? "alarm" : ""}`, `${whole(count)} ${word}`),
  ]);
  return [whole(rows.filter((row) => row.values).length), words];
}

function tiles(run) {
  const tile = (label, value, ...notes) =>
    h(
      "div.card.tile",
      h("h3", label),
      h("strong", value),
      notes.map((note) => note && aside(note)),
    );
  const bests = run.evaluations.map((evaluation) => {
    const best = bestOf(evaluation);
    const ends = best?.ends && h("small", interval(best.ends));
    return (
      best &&
      tile(
        `${evaluation.goal ? "Best" : "Best checkpoint's"} ${best.metric} on ${evaluation.name}`,
        [best.value, ends],
        best.where,
      )
    );
  });
  return h(
    "div.tiles",
    bests,
    tile("Step", whole(run.step), stopReason(run)),
    tile("Results", ...tally(run)),
    run.attempts.length > 0 && tile("Training time", trainingTime(run), restarts(run)),
  );
}

function runsTable(runs) {
  const rows = runs.map((run, at) => {
    const bests = run.evaluations.map((evaluation) => {
      const best = bestOf(evaluation);
      const about = best && `${best.ends ? `${interval(best.ends)}; ` : ""}${best.where}`;
      return best && h("div", h("b", best.value), ` ${best.metric} on ${evaluation.name}`, h("small", about));
    });
    const [results, words] = tally(run);
    return h(
      "tr",
      h("td.prose", h("b", runLabel(run, at)), h("small", run.path)),
      h("td", bests),
      h("td.prose", badge(run.state), h("small", stopReason(run))),
      h("td.number", whole(run.step)),
      h("td.number", results, h("small", words)),
      h("td.number", run.attempts.length > 0 ? [trainingTime(run), h("small", restarts(run))] : "–"),
    );
  });
  const head = [
    ["Run", "Best", "State"].map((name) => h("th", name)),
    ["Step", "Results", "Time"].map((name) => h("th.number", name)),
  ];
  return h("div.card", table("run-table", head, rows));
}

function spending(run, label) {
  const all = trainingSeconds(run);
  const parts = SPENDING.map(([what, name], at) => {
    return { name, seconds: secondsOn(run, what), color: what === "other" ? themed("training") : paletteColor(at) };
  });
  const bar = parts.map(({ name, seconds, color }) =>
    h("span", { title: name, style: `flex: ${(100 * seconds) / all}; background: ${color}` }),
  );
  const legend = parts.map(({ name, seconds, color }) =>
    h("span", swatch(color), h("b", name), ` ${duration(seconds)}, ${Math.round((100 * seconds) / all)}%`),
  );
  const scoring = total(run.evaluations.map((evaluation) => evaluation.seconds));
  return h(
    "div.spending",
    label && h("h3", label),
    all > 0 && [h("div.shares", bar), h("div.legend", legend)],
    aside(
      all > 0 ? "Save and evaluation are the time that training waited for them. " : "No training time is recorded. ",
      scoring > 0 && `Scoring took ${duration(scoring)} in all, wherever it ran.`,
    ),
  );
}

function timeSection(runs) {
  const bars = runs.map((run) => spending(run, runs.length > 1 && run.name));
  return section("time", "Where the time went", null, h("div.card", bars));
}

function attemptsSection({ attempts }) {
  if (!attempts.length) return null;
  const rows = attempts.map((attempt, at) => {
    const least = attempt.outcome === "killed" ? "≥ " : "";
    return h(
      "tr",
      h("td.number", String(at + 1)),
      h("td.prose", badge(attempt.outcome), attempt.detail),
      h("td", moment(attempt.started), h("small", attempt.host)),
      h("td.number", whole(attempt.first_step)),
      h("td.number", least + whole(attempt.step)),
      h("td.number", least + duration(Math.max(attempt.updated - attempt.started, 0))),
    );
  });
  const head = [
    h("th.number", "#"),
    h("th", "Outcome"),
    h("th", "Started"),
    ["From step", "To step", "Lasted"].map((name) => h("th.number", name)),
  ];
  const more = rows.length > LATEST_ATTEMPTS && toggle("all-attempts", `All ${whole(rows.length)}`);
  const shown = chosen("all-attempts", false) ? rows : rows.slice(-LATEST_ATTEMPTS);
  return section("attempts", "Starts and stops", more, h("div.card", table("attempt-table", head, shown)));
}

function settingsSection(runs, settings) {
  if (!settings.length) return null;
  const everything = chosen("all-settings", false);
  const several = runs.length > 1;
  const rows = settings
    .filter((setting) => everything || setting.differs)
    .map(({ name, values, differs }) =>
      h(
        `tr.${differs && everything ? "differs" : ""}`,
        h("td.code", name),
        values.map((value) => h("td.code.prose", h("div", value ?? "–"))),
      ),
    );
  const head = [h("th", "Setting"), runs.map((run, at) => h("th", several ? runLabel(run, at) : "Value"))];
  const body = rows.length ? h("div.card", table("setting-table", head, rows)) : several && aside("None does.");
  const title = several && !everything ? "Settings that differ" : "Settings";
  return section("settings", title, toggle("all-settings", `Show all ${settings.length}`), body);
}
