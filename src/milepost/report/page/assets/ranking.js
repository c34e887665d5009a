// Many runs: their ranking, how each is drawn, and the score against each setting.

const SETTING_CHARTS_AT_FIRST = 6;
const LOG_RATIO = 30;

const numeric = (text) => (text != null && /^-?[\d.]+(e[-+]?\d+)?$/i.test(text) ? Number(text) : text);
const hiddenRuns = () => chosen("hidden", new Set());

/** By path. The leading rows have a colour each, and one that is hidden passes its own to the next in line. */
function looksOf(runs, ranking, open) {
  const rows = (ranking?.rows ?? [{ runs: [0] }]).map((row) => row.runs.map((at) => runs[at].path));
  const hidden = rows.map((paths) => paths.every((path) => hiddenRuns().has(path)));
  const free = [...hidden.keys()].filter((place) => place < PALETTE_SIZE && hidden[place]);
  const looks = new Map();
  rows.forEach((paths, place) => {
    const index = place < PALETTE_SIZE ? place : hidden[place] ? undefined : free.shift();
    for (const path of paths) {
      const isOpen = path === open.path;
      const color = index == null ? themed(isOpen ? "text" : "training") : paletteColor(index);
      looks.set(path, { place, color, hidden: hidden[place], leading: index != null || isOpen, open: isOpen });
    }
  });
  return looks;
}

function scoreOf({ value, spread, ends }) {
  return [number(value), spread != null && ` ± ${number(spread)}`, ends && h("small", interval(ends))];
}

function rankingTiles({ rows, metric, name, config }) {
  const [best] = rows;
  if (best.rank !== 1) return null;
  const tied = rows.filter((row) => row.tied).length;
  const doubt = tied ? `cannot be told apart from ${counted(tied, "other")}` : best.best_step && `at step ${whole(best.best_step)}`;
  return h(
    "div.tiles",
    { key: "ranking" },
    tile("Winner", best.name, doubt, config),
    tile(`${metric} on ${name}`, scoreOf(best), best.spread != null && `mean and standard deviation of ${best.runs.length} runs`),
    best.test && tile(`${metric} on the test set`, scoreOf(best.test), "scored on the winner alone"),
  );
}

function setHidden(paths, hidden) {
  const others = [...hiddenRuns()].filter((path) => !paths.includes(path));
  choose("hidden", new Set(hidden ? [...others, ...paths] : others));
}

function rankingRow(row, all, looks) {
  const runs = row.runs.map((at) => all[at]);
  const paths = runs.map((run) => run.path);
  const look = looks.get(paths[0]);
  const open = paths.some((path) => looks.get(path).open);
  const shown = { type: "checkbox", checked: !look?.hidden, ariaLabel: `Show ${row.name}` };
  const name = { ariaPressed: String(open), disabled: !look, onclick: () => choose("run", paths[0]) };
  const marks = [
    row.rank === 1 && badge("best"),
    row.tied && badge("tied", "It cannot be told apart from the best."),
    row.other_examples && badge("other examples", "It was not scored on the same examples as most."),
    row.partial && badge("partial", "It was scored on a part of the data."),
  ];
  return h(
    `tr.${row.rank === 1 ? "best" : ""}.${open ? "open" : ""}`,
    { key: row.name },
    h(
      "td",
      h(
        "div.who",
        look && h("input", { ...shown, onchange: ({ target }) => setHidden(paths, !target.checked) }),
        h("button", name, look && swatch(look.color), row.name),
      ),
    ),
    h("td.number", row.rank ?? "–"),
    h("td.number", scoreOf(row)),
    h("td.standing", marks),
    row.settings.map((text) => h("td.code.value", h("div", { title: text ?? "" }, text ?? "–"))),
    h("td.number", whole(row.step)),
    h("td.prose", stateBadge(row.state, runs), row.error && h("small", row.error)),
  );
}

function rankingSection(runs, ranking, looks) {
  const { rows, keys, metric, mode } = ranking;
  const order = chosen("rank", { column: 1, descending: false });
  const columns = [
    [ranking.path ? "Trial" : "Run", (row) => row.name, ""],
    ["Rank", (row) => row.rank],
    [metric ?? "Score", (row) => row.value, "number", mode === "max"],
    ["Standing", (row) => (row.rank === 1 ? 0 : row.tied ? 1 : null), ""],
    ...keys.map((key, at) => [key, (row) => numeric(row.settings[at]), "code.value"]),
    ["Step", (row) => row.step, "number", true],
    ["State", (row) => row.state, ""],
  ];
  const head = columns.map(([label, , kind, down], at) => sortingHeading("rank", order, label, at, kind, !!down));
  const body = sorted(rows, columns[order.column]?.[1] ?? (() => null), order.descending);
  const paths = (test) => rows.filter(test).flatMap((row) => row.runs.map((at) => runs[at].path));
  const only = (label, test) => h("button", { onclick: () => choose("hidden", new Set(paths((row) => !test(row)))) }, label);
  const controls = h("div.picker", only("Show all lines", () => true), only("Only best and tied", (row) => row.rank === 1 || row.tied));
  const rule = metric && `By the ${mode === "max" ? "highest" : "lowest"} ${metric} on ${ranking.name}, at each one's best checkpoint.`;
  const more = rows.length > PALETTE_SIZE && ` Scroll the table for all ${whole(rows.length)}.`;
  return section(
    "ranking",
    "Ranking",
    controls,
    h("div.card", table("run-table", head, body.map((row) => rankingRow(row, runs, looks)))),
    aside(rule, ranking.path && " A trial that trained for longer ranks above one that was stopped.", more),
  );
}

function settingCard(runs, { rows, metric }, looks, key, at) {
  const scored = rows.filter((row) => row.rank && row.value != null).reverse();
  const values = scored.map((row) => numeric(row.settings[at]) ?? "–");
  const kinds = sorted([...new Set(values)], (value) => value);
  if (kinds.length < 2) return null;
  const numbers = values.every((value) => typeof value === "number");
  const log = numbers && kinds[0] > 0 && kinds.at(-1) / kinds[0] >= LOG_RATIO;
  const paths = scored.map((row) => runs[row.runs[0]]?.path);
  const trace = {
    x: numbers ? values : values.map((value) => kinds.indexOf(value)),
    y: scored.map((row) => row.value),
    text: scored.map((row, place) => `${plain(row.name)}: ${number(row.value)} at ${plain(values[place])}`),
    meta: { runs: paths },
    mode: "markers",
    cliponaxis: false,
    marker: {
      color: paths.map((path) => looks.get(path)?.color ?? themed("training")),
      symbol: scored.map((row) => (row.rank === 1 ? "star" : row.state === "stopped" ? "circle-open" : "circle")),
      size: scored.map((row) => (row.rank === 1 ? 15 : 8)),
    },
    hovertemplate: "%{text}<extra></extra>",
  };
  const xaxis = numbers
    ? axis({ type: log ? "log" : "linear", exponentformat: "e", ...(log && { dtick: 1 }) })
    : labelAxis(kinds, 16, { range: [-0.5, kinds.length - 0.5] });
  const drawn = chart(`against-${key}`, `${metric} against ${key}`, 210, [trace], { hovermode: "closest", xaxis, yaxis: axis() });
  return h("div.card", { key }, h("header", h("h3", key)), drawn);
}

function settingCharts(runs, ranking, looks) {
  const cards = ranking.keys.map((key, at) => settingCard(runs, ranking, looks, key, at)).filter(Boolean);
  if (!cards.length || ranking.rows.length < 3) return null;
  const shown = chosen("all-against", false) ? cards : cards.slice(0, SETTING_CHARTS_AT_FIRST);
  const more = cards.length > SETTING_CHARTS_AT_FIRST && toggle("all-against", `All ${cards.length} charts`);
  const stopped = ranking.rows.some((row) => row.state === "stopped");
  return section(
    "against",
    `${ranking.metric} against each setting`,
    more,
    h(`div.grid.of-${Math.min(shown.length, 5)}`, shown),
    aside("A star marks the winner.", stopped && " A ring is a trial that was stopped early, and so had less training."),
  );
}
