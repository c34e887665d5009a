// The page from top to bottom, and keeping it live.

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 5000;
const page = JSON.parse(document.getElementById("data").textContent);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function masthead({ runs, ranking }, dark) {
  const [run] = runs;
  const freshness = page.live ? (page.problem ? `Not current: ${page.problem}` : "Live") : moment(page.made);
  const about = ranking ? [ranking.path] : run ? [run.watched ? `Watching ${run.watched}` : run.task, run.path] : [];
  const many = ranking && [counted(ranking.rows.length, ranking.path ? "trial" : "run"), ranking.state && badge(ranking.state)];
  return h(
    "header.masthead",
    h(
      "div",
      h("h1", many || (run ? [run.name, stateBadge(run.state, runs)] : "Waiting for a run")),
      aside(about.filter(Boolean).join(" · ")),
    ),
    h(
      "div.corner",
      h(`span.${page.problem ? "alarm" : ""}`, { id: "freshness" }, `Milepost · ${freshness}`),
      h("button", { id: "theme", onclick: () => choose("dark", !dark) }, dark ? "Light" : "Dark"),
    ),
  );
}

/** What follows it is about one run and one evaluation. */
function navigation(runs, looks, run, evaluationPicker) {
  const options = [...runs]
    .sort((a, b) => looks.get(a.path).place - looks.get(b.path).place)
    .map(({ path, name }) => h("option", { key: path, value: path, defaultSelected: path === run.path }, name));
  const select = h("select", { id: "run", ariaLabel: "Run", onchange: ({ target }) => choose("run", target.value) }, options);
  return h(
    "nav",
    runs.length > 1 && [h("span", "Run"), select, stateBadge(run.state, [run])],
    evaluationPicker && [h("span", "Evaluation"), evaluationPicker],
  );
}

/** The one that the reader has chosen, or else the winner. */
function openRun({ runs, ranking }) {
  return runs.find(({ path }) => path === chosen("run")) ?? runs[ranking?.rows.flatMap((row) => row.runs)[0] ?? 0];
}

function sections(report, dark) {
  const { runs, settings, ranking } = report;
  const top = [masthead(report, dark), notices("notices", "wary", report.notices)];
  if (!runs.length) return top;
  const run = openRun(report);
  const looks = looksOf(runs, ranking, run);
  const names = run.evaluations.map(({ name, rows }) => [name, rows.some(isWrong) && h("small.alarm", "problems")]);
  const [evaluationAt, evaluationPicker] = picker("evaluation", names);
  const evaluation = run.evaluations[evaluationAt];
  const overall = [timeSection(runs, run), settingsSection(runs, settings, looks)];
  const summary = [notices("problems", "bad", problemsOf(run)), tiles(run), runFacts(run)];
  return [
    top,
    ranking
      ? [
          rankingTiles(ranking),
          notices("cautions", "wary", ranking.notes),
          rankingSection(runs, ranking, looks),
          curveSections(runs, looks),
          settingCharts(runs, ranking, looks),
          overall,
        ]
      : [summary, curveSections(runs, looks)],
    (ranking || evaluationPicker) && navigation(runs, looks, run, evaluationPicker),
    ranking && summary,
    detailsSection(run, evaluation),
    checkpointsSection(run, evaluation),
    attemptsSection(run),
    !ranking && overall,
  ];
}

function draw() {
  const dark = chosen("dark", prefersDark.matches);
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  const focused = document.activeElement;
  update(document.querySelector("main"), h("main", sections(page.report, dark)));
  const select = document.getElementById("run");
  if (select) select.value = openRun(page.report).path;
  if (focused.isConnected) focused.focus({ preventScroll: true }); // A row that was sorted elsewhere has lost it.
  drawCharts();
}

function setProblem(problem) {
  if (problem === page.problem) return;
  page.problem = problem;
  draw();
}

/** A server that is suspended takes the request and never answers, so silence counts too. */
async function poll(tag) {
  const silence = setTimeout(setProblem, PATIENCE_MILLISECONDS, "the server does not answer");
  let [problem, report] = [];
  try {
    const reply = await fetch("data.json", { headers: tag ? { "If-None-Match": tag } : {} });
    if (reply.ok) [report, tag] = [await reply.json(), reply.headers.get("ETag")];
    else if (reply.status !== 304) problem = await reply.text();
  } catch {
    problem = "the server does not answer";
  }
  clearTimeout(silence);
  setTimeout(poll, POLL_MILLISECONDS, tag);
  if (!report) return setProblem(problem);
  Object.assign(page, { report, problem });
  draw();
}

prefersDark.addEventListener("change", draw);
draw();
if (page.live) setTimeout(poll, POLL_MILLISECONDS);
