// The page from top to bottom, and keeping it live.

const POLL_MILLISECONDS = 2000;
const page = JSON.parse(document.getElementById("data").textContent);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function masthead(runs, dark) {
  const [run] = runs;
  const alone = runs.length === 1;
  const freshness = page.live ? (page.problem ? `Not current: ${page.problem}` : "Live") : moment(page.made);
  return h(
    "header.masthead",
    h(
      "div",
      h("h1", alone ? [run.name, badge(run.state)] : counted(runs.length, "run")),
      alone && aside([run.watched ? `Watching ${run.watched}` : run.task, run.path].filter(Boolean).join(" · ")),
    ),
    h(
      "div.corner",
      h(`span.${page.problem ? "alarm" : ""}`, { id: "freshness" }, `Milepost · ${freshness}`),
      h("button", { id: "theme", onclick: () => choose("dark", !dark) }, dark ? "Light" : "Dark"),
    ),
  );
}

function sections({ runs, settings }, dark) {
  const [runAt, runPicker] = picker("run", runs.map(runLabel));
  const run = runs[runAt];
  const [evaluationAt, evaluationPicker] = picker(
    "evaluation",
    run.evaluations.map(({ name }) => name),
  );
  const evaluation = run.evaluations[evaluationAt];
  const several = runs.length > 1;
  const overall = [timeSection(runs), settingsSection(runs, settings)];
  return [
    masthead(runs, dark),
    several ? runsTable(runs) : tiles(run),
    curveSections(runs),
    several && overall,
    (runPicker || evaluationPicker) &&
      h(
        "nav",
        runPicker && [h("span", "Run"), runPicker],
        evaluationPicker && [h("span", "Evaluation"), evaluationPicker],
      ),
    detailsSection(run, evaluation),
    checkpointsSection(evaluation, `${runAt}-${evaluationAt}`),
    attemptsSection(run),
    !several && overall,
  ];
}

/** Everything is built anew, but for the charts. The focus, what is being typed and the scrolling carry over. */
function draw() {
  const dark = chosen("dark", prefersDark.matches);
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  const { id: focused, value: typed } = document.activeElement;
  const scrolled = [...document.querySelectorAll(".scrolling")].map((box) => [box.id, box.scrollLeft, box.scrollTop]);
  const place = [scrollX, scrollY];
  const old = document.querySelector("main");
  old.style.minHeight = `${old.offsetHeight}px`; // Or the page would shrink, and jump, as its charts move out.
  old.replaceWith(h("main", sections(page.report, dark)));
  drawCharts();
  scrollTo(...place);
  for (const [id, left, top] of scrolled) document.getElementById(id)?.scrollTo(left, top);
  const again = document.getElementById(focused);
  again?.focus({ preventScroll: true });
  if (again && typed) again.value = typed;
}

async function poll(tag) {
  const before = [tag, page.problem];
  try {
    const reply = await fetch("data.json", { headers: tag ? { "If-None-Match": tag } : {} });
    page.problem = reply.ok || reply.status === 304 ? undefined : await reply.text();
    if (reply.ok) [page.report, tag] = [await reply.json(), reply.headers.get("ETag")];
  } catch {
    page.problem = "the server does not answer";
  }
  setTimeout(poll, POLL_MILLISECONDS, tag);
  if (tag !== before[0] || page.problem !== before[1]) draw();
}

prefersDark.addEventListener("change", draw);
draw();
if (page.live) setTimeout(poll, POLL_MILLISECONDS);
