// The checkpoint table. Only one page of it is ever in the document.

const ROWS_PER_PAGE = 15;
const troubled = (row) => Boolean(row.note || row.damage || row.cause);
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

/** Column -1 is the step. Rows without a value come last either way. */
function sorted(rows, { column, descending }) {
  const key = (row) => (column < 0 ? row.step : row.values?.[column]);
  const ranked = rows
    .filter((row) => key(row) != null)
    .sort((a, b) => (descending ? key(b) - key(a) : key(a) - key(b)));
  return [...ranked, ...rows.filter((row) => key(row) == null)];
}

function checkpointRow(row, metrics) {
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
  const exports = (row.exports ?? []).map(({ name, formats }) => h("div", name, h("small", formats.join(", "))));
  const notes = [...new Set([row.note, row.damage])].filter(Boolean);
  return [
    h(
      `tr.${row.best ? "best" : ""}`,
      h("td.number", whole(row.step)),
      values.slice(0, 1),
      h("td", marks),
      h("td", row.proof && badge(row.proof, PROOFS.get(row.proof))),
      h("td", exports),
      h("td.number", row.damage ? badge("damaged") : row.kept ? size(row.bytes ?? 0) : "–"),
      values.slice(1),
    ),
    notes.map((note) => h("tr.note", h("td"), h("td", { colSpan: metrics.length + 4 }, h("pre", note)))),
  ];
}

function pager(key, rows, page, pages) {
  const turn = (label, to) =>
    h("button", { id: `${key}-${label}`, disabled: to < 0 || to >= pages, onclick: () => choose(key, to) }, label);
  const find = ({ target }) => {
    if (target.value === "") return;
    const away = (at) => Math.abs(rows[at].step - target.valueAsNumber);
    const nearest = rows.reduce((best, _, at) => (away(at) < away(best) ? at : best), 0);
    choose(key, Math.floor(nearest / ROWS_PER_PAGE));
  };
  const search = { id: "find-step", type: "number", placeholder: "Go to step", ariaLabel: "Go to step" };
  return h(
    "div.pager",
    h("input", { ...search, onkeydown: (event) => event.key === "Enter" && find(event) }),
    h("span", `Page ${whole(page + 1)} of ${whole(pages)}`),
    turn("Previous", page - 1),
    turn("Next", page + 1),
  );
}

function checkpointsSection(evaluation, key) {
  const { metrics, superseded } = evaluation;
  if (!evaluation.rows.length)
    return section("checkpoints", "Checkpoints", null, h("div.card", aside("There is none yet.")));
  const groups = FILTERS.map(([label, test]) => [label, evaluation.rows.filter(test)]);
  const offered = groups.map(([label, rows]) => [label, h("small", whole(rows.length))]);
  const [filter, filters] = picker("filter", offered);
  const order = chosen(`order-${key}`, { column: -1, descending: true });
  const rows = sorted(groups[filter][1], order);
  const pages = Math.ceil(rows.length / ROWS_PER_PAGE);
  const pageKey = `page-${key}-${filter}-${order.column}-${order.descending}`;
  const page = Math.min(chosen(pageKey, 0), pages - 1);
  const shown = rows.slice(page * ROWS_PER_PAGE, (page + 1) * ROWS_PER_PAGE);
  const pinned = rows.filter((row) => row.best && !shown.includes(row));

  const heading = (label, column) => {
    const current = order.column === column;
    const onclick = () => choose(`order-${key}`, { column, descending: !(current && order.descending) });
    const ariaSort = current ? (order.descending ? "descending" : "ascending") : "none";
    return h("th.number", { ariaSort }, h("button", { id: `sort-${column}`, onclick }, label));
  };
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
        [...pinned, ...shown].map((row) => checkpointRow(row, metrics)),
      ),
      rows.length === 0 && aside("There is none."),
      pages > 1 && pager(pageKey, rows, page, pages),
    ),
    superseded > 0 &&
      aside(`Not shown: ${counted(superseded, "result")} from before the data or the settings changed.`),
  );
}
