// The checkpoint table. Only one page of it is ever in the document.

const ROWS_PER_PAGE = 15;
const troubled = (row) => Boolean(row.note || row.damage || row.cause || row.elsewhere?.length);
const isWrong = (row) => row.state === "failed" || row.proof === "mismatch";
const FILTERS = [
  ["All", () => true],
  ["Best and tied", (row) => row.best || row.tied],
  ["On disk", (row) => row.kept],
  ["Exported", (row) => row.exports],
  ["Problems", troubled],
];
const PROOFS = new Map([
  ["proved", "Checksums, the fingerprint and the probe show that this is the model that was trained."],
  ["no probe", "Checksums and the fingerprint match. There was no probe to run."],
  ["unproved", "There was nothing from the trainer to check these weights against."],
  ["not proved", "The model depends on state in the trainer's process that no checkpoint holds."],
  ["mismatch", "This is not the model that was trained."],
]);

function checkpointRow(row, metrics, sought) {
  const values = metrics.map((_, at) =>
    h(
      "td.number",
      row.values && number(row.values[at]),
      row.intervals?.[at] && h("small", interval(row.intervals[at])),
    ),
  );
  const marks = [
    row.best && badge("best"),
    row.tied && badge("tied", "This evaluation cannot tell it apart from the best."),
    row.state && row.state !== "scored" && badge(row.state, row.cause),
    row.partial && badge("partial", "It was scored on a part of the data."),
    row.ema && badge("EMA", "The averaged weights were scored."),
  ];
  const exports = (row.exports ?? []).map(({ name, formats, path, current }) =>
    current
      ? h("div", h("b", name), h("small", formats.join(", ")), h("small.code.path", path))
      : h("div.aside", { title: path }, "superseded"),
  );
  const notes = [...new Set([row.note, row.damage, ...row.elsewhere])].filter(Boolean);
  return [
    h(
      `tr.${row.best ? "best" : ""}.${sought ? "sought" : ""}`,
      { key: row.step },
      h("td.number", whole(row.step)),
      values.slice(0, 1),
      h("td", marks),
      h("td", row.proof && badge(row.proof, PROOFS.get(row.proof))),
      h("td", exports),
      h("td.number", row.damage ? badge("damaged") : row.kept ? size(row.bytes ?? 0) : "–"),
      values.slice(1),
    ),
    notes.map((note) =>
      h("tr.note", { key: `note ${row.step}` }, h("td"), h("td", { colSpan: metrics.length + 4 }, h("pre", note))),
    ),
  ];
}

/** A page that was turned to keeps its steps, whatever comes later. The first follows the run. */
function pager(key, rows, shown) {
  const start = rows.indexOf(shown[0]);
  const turnTo = (at, sought) => {
    const steps = rows.slice(Math.max(at, 0), Math.max(at, 0) + ROWS_PER_PAGE).map((row) => row.step);
    choose(key, at > 0 || sought != null ? { steps, sought } : null);
  };
  const turn = (label, to, disabled) => h("button", { id: `turn-${label}`, disabled, onclick: () => turnTo(to) }, label);
  const find = ({ target }) => {
    if (Number.isNaN(target.valueAsNumber)) return;
    const away = (at) => Math.abs(rows[at].step - target.valueAsNumber);
    const nearest = rows.reduce((best, _, at) => (away(at) < away(best) ? at : best), 0);
    turnTo(nearest - (nearest % ROWS_PER_PAGE), rows[nearest].step);
  };
  const search = { id: "find-step", type: "number", placeholder: "Go to step", ariaLabel: "Go to step" };
  const [page, end] = [Math.ceil(start / ROWS_PER_PAGE) + 1, rows.indexOf(shown.at(-1)) + 1];
  return h(
    "div.pager",
    { key: "pager" },
    h("input", { ...search, oninput: find, onchange: find }),
    h("span", `Page ${whole(page)} of ${whole(page + Math.ceil((rows.length - end) / ROWS_PER_PAGE))}`),
    turn("Previous", start - ROWS_PER_PAGE, start === 0),
    turn("Next", end, end === rows.length),
  );
}

/** Each row, with what has gone wrong at its step in the run's other evaluations. */
function rowsOf(run, evaluation) {
  const notes = new Map();
  for (const other of run.evaluations.filter((item) => item !== evaluation))
    for (const { step, note } of other.rows.filter(isWrong))
      notes.set(step, [...(notes.get(step) ?? []), `${other.name}: ${note}`]);
  return evaluation.rows.map((row) => ({ ...row, elsewhere: notes.get(row.step) ?? [] }));
}

function checkpointsSection(run, evaluation) {
  const { metrics, superseded } = evaluation;
  if (!evaluation.rows.length)
    return section("checkpoints", "Checkpoints", null, h("div.card", aside("There is none yet.")));
  const all = rowsOf(run, evaluation);
  const groups = FILTERS.map(([label, test]) => [label, all.filter(test)]);
  const offered = groups.map(([label, rows]) => [label, h("small", whole(rows.length))]);
  const [filter, filters] = picker("filter", offered);
  const key = `${run.path}-${evaluation.name}`;
  const order = chosen(`sort-${key}`, { column: -1, descending: true }); // Column -1 is the step.
  const value = (row) => (order.column < 0 ? row.step : row.values?.[order.column]);
  const rows = sorted(groups[filter][1], value, order.descending);
  const pageKey = `page-${key}-${filter}-${order.column}-${order.descending}`;
  const page = chosen(pageKey, null);
  const held = page ? rows.filter((row) => page.steps.includes(row.step)) : [];
  const shown = held.length ? held : rows.slice(0, ROWS_PER_PAGE);
  const pinned = rows.filter((row) => row.best && !shown.includes(row));

  const heading = (label, column) => sortingHeading(`sort-${key}`, order, label, column);
  const headings = metrics.map(heading);
  const head = [
    heading("Step", -1),
    headings.slice(0, 1), // The metric that decides stays in sight on a narrow screen.
    h("th", "Standing"),
    h("th", "Proof"),
    h("th", "Exports"),
    h("th.number", "On disk"),
    headings.slice(1),
  ];
  return section(
    "checkpoints",
    "Checkpoints",
    filters,
    h(
      "div.card",
      table(
        "checkpoint-table",
        head,
        [...pinned, ...shown].map((row) => checkpointRow(row, metrics, row.step === page?.sought)),
      ),
      rows.length === 0 && aside("There is none."),
      rows.length > ROWS_PER_PAGE && pager(pageKey, rows, shown),
    ),
    superseded > 0 &&
      aside(`Not shown: ${counted(superseded, "result")} from before the data or the settings changed.`),
  );
}
