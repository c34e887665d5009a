// Whole runs: their summaries, restarts, time and settings.

const SPENDING = [
  ["step", "Step"],
  ["data", "Data"],
  ["save", "Save"],
  ["evaluation", "Evaluation"],
  ["other", "Other"],
];
const LATEST_ATTEMPTS = 10;
const MOST_SETTING_COLUMNS = 24;
const MOST_TIME_BARS = 4;

const secondsOn = (run, what) => total(run.attempts.map((attempt) => attempt.seconds[what] ?? 0));
const trainingSeconds = (run) => total(SPENDING.map(([what]) => secondsOn(run, what)));
const trainingTime = (run) =>
  (run.attempts.some(({ outcome }) => outcome === "killed") ? "≥ " : "") + duration(trainingSeconds(run));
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

/** For each evaluation that has failed or mismatched somewhere, a sentence. */
function problemsOf(run) {
  return run.evaluations.flatMap(({ name, rows }) => {
    const [wrong, owed] = [rows.filter(isWrong), rows.filter((row) => row.state)];
    const what = wrong.every((row) => row.proof === "mismatch") ? "found a mismatch" : "failed";
    const where = `${whole(wrong.length)} of ${counted(owed.length, "checkpoint")}`;
    return wrong.length ? [`${name} ${what} at ${where}. At step ${whole(wrong.at(-1).step)}: ${wrong.at(-1).note}`] : [];
  });
}

const stateBadge = (state, runs) =>
  badge(state === "finished" && runs.some((run) => problemsOf(run).length) ? "finished, with problems" : state);

function notices(id, tone, texts) {
  const lines = texts.map((text) => h("p", text));
  return lines.length > 0 && h(`div.card.notice.${tone}`, { id, role: tone === "bad" ? "alert" : "note" }, lines);
}

function tile(label, value, ...notes) {
  return h(
    "div.card.tile",
    h("h3", label),
    h("strong", value),
    notes.map((note) => note && aside(note)),
  );
}

/** What the run hands over, and what a resume has changed. */
function runFacts(run) {
  const exports = run.evaluations[0].rows.flatMap(({ step, exports }) =>
    (exports ?? []).filter((item) => item.current).map((item) => ({ ...item, step })),
  );
  const lines = [
    ...exports.map(({ name, step, path }) => h("p", h("b", `Export ${name}`), `, step ${whole(step)}: `, h("span.code", path))),
    ...run.changes.map(({ step, text }) => h("p", h("b", `Changed at step ${whole(step)}`), `: ${text}`)),
  ];
  return lines.length > 0 && h("div.card.facts", { id: "facts" }, lines);
}

function tiles(run) {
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
    { key: "run" },
    bests,
    tile("Step", whole(run.step), stopReason(run)),
    tile("Results", ...tally(run)),
    run.attempts.length > 0 && tile("Training time", trainingTime(run), restarts(run)),
  );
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

function timeSection(runs, open) {
  const bars = (runs.length > MOST_TIME_BARS ? [open] : runs).map((run) => spending(run, runs.length > 1 && run.name));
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

function settingsSection(runs, settings, looks) {
  if (!settings.length) return null;
  const everything = chosen("all-settings", false);
  const several = runs.length > 1;
  const place = (at) => looks.get(runs[at].path).place;
  const columns = [...runs.keys()]
    .sort((a, b) => place(a) - place(b))
    .filter((at) => place(at) < MOST_SETTING_COLUMNS || looks.get(runs[at].path).open);
  const rows = settings
    .filter((setting) => everything || setting.differs)
    .map(({ name, values, differs }) =>
      h(
        `tr.${differs && everything ? "differs" : ""}`,
        { key: name },
        h("td.code", name),
        columns.map((at) => h("td.code.prose", h("div", values[differs ? at : 0] ?? "–"))),
      ),
    );
  const label = (run) => (several ? [swatch(looks.get(run.path).color), run.name] : "Value");
  const head = [h("th", "Setting"), columns.map((at) => h("th.prose", label(runs[at])))];
  const body = rows.length ? h("div.card", table("setting-table", head, rows)) : several && aside("None does.");
  const title = several && !everything ? "Settings that differ" : "Settings";
  const rest = columns.length < runs.length && aside(`Of the best ${MOST_SETTING_COLUMNS} runs, and the open one.`);
  return section("settings", title, toggle("all-settings", `Show all ${settings.length}`), body, rest);
}
