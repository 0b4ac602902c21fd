// The table of episodes, and one task's rows across the steps.

import { chart } from "./chart.js";
import { address, colourOf, duration, el, episodeAt, get, mean, number, rewardBadge, signed, stopBadge, tabs } from "./dom.js";

const PAGE = 50;
const TYPING_MS = 200;
const COLUMNS = {
  step: "Step", reward: "Reward", advantage: "Adv.", prompt: "Task", reply: "Reply",
  stop: "Stop", calls: "Calls", turns: "Turns", tokens: "Tokens", seconds: "Time",
};
const HELP = "Words and \"phrases\" are looked for in all of an episode, and - turns a term round.\n" +
  "Numbers: step, group, reward, advantage, turns, tokens, forks, calls, ok_calls, failed_calls, seconds, part.NAME\n" +
  "Names: stop, tool, task";

const shortcuts = (full) => ({
  "Full reward, no successful call": `reward>=${full} ok_calls=0`,
  "Failed calls": "failed_calls>0",
  "Cut short": "stop!=finished stop!=tool_ended stop!=outage",
  Forked: "forks>0",
  Outages: "stop=outage",
});

function rowsOf(rows, run, full, sorting) {
  const cells = (row) => ({
    step: el("a", { href: episodeAt(run, row) }, number(row.step), !sorting && row.split === "eval" && " eval"),
    reward: rewardBadge(row.reward, full),
    advantage: el("span", row.advantage > 0 ? "up" : row.advantage < 0 ? "down" : "muted", signed(row.advantage)),
    prompt: row.prompt,
    reply: row.reply,
    stop: stopBadge(row.stop),
    calls: [number(row.ok_calls), row.failed_calls > 0 && el("span", { class: "down", title: "failed" }, ` +${row.failed_calls}✕`)],
    turns: [number(row.turns), row.forks > 0 && el("span", { class: "muted", title: "forks" }, ` ⑂${row.forks}`)],
    tokens: number(row.tokens),
    seconds: duration(row.seconds),
  });
  const heading = (name, title) => (!sorting || ["prompt", "reply"].includes(name) ? title : sorting(name, title));
  return el("div", "card scrolls", el("table", "episodes",
    el("thead", {}, el("tr", {}, Object.entries(COLUMNS).map(([name, title]) => el("th", name, heading(name, title))))),
    el("tbody", {}, rows.map((row) => el("tr", {
      onclick: ({ target }) => { if (!target.closest("a") && getSelection().isCollapsed) location.hash = episodeAt(run, row); },
    }, Object.entries(cells(row)).map(([name, cell]) => el("td", name, cell)))))));
}

// The frame outlives each search, so that typing is never interrupted.
let current, timer;
const box = el("input", {
  type: "search", placeholder: "Search, or filter: reward<1 tool=python \"Traceback\"", "aria-label": "Search", title: HELP,
  "data-key": "/", spellcheck: "false",
  oninput() {
    clearTimeout(timer);
    timer = setTimeout(() => {
      timer = null;
      if (box.isConnected) location.replace(address("episodes", { ...current, q: box.value, offset: null }));
    }, TYPING_MS);
  },
});
const [choices, filters, results] = [el("div", "bar tight"), el("div", "bar"), el("div", {})];
const frame = el("div", {}, el("div", "bar", box, choices), filters, results);

export async function table(runs, parameters) {
  const { run, q = "", sort = "-step", split = runs[run]?.split } = (current = parameters);
  const offset = Number(parameters.offset) || 0;
  const link = (changes) => address("episodes", { ...parameters, offset: null, ...changes });
  const found = await get(`${run}/episodes`, { q: `split=${split} ${q}`, sort, offset, limit: PAGE }).catch((error) => error);
  if (parameters !== current) return frame;
  const full = runs[run]?.full_reward ?? 1;
  if (!timer) box.value = q;
  choices.replaceChildren(
    runs.length > 1 ? tabs({ ...runs.map(({ name }) => name) }, run, (other) => link({ run: other })) : "",
    tabs({ train: "Training", eval: "Evaluation" }, split, (other) => link({ split: other })));
  const chips = Object.entries(shortcuts(full)).map(([title, terms]) => el("a", {
    class: "chip", "aria-current": q.includes(terms) && "true",
    href: link({ q: (q.includes(terms) ? q.replace(terms, "") : `${q} ${terms}`).trim() }),
  }, title));
  if (found instanceof Error) {
    filters.replaceChildren(...chips);
    results.replaceChildren(el("p", "problem", found.message));
    return frame;
  }
  const turning = (to, key, sign, isOn) => el("a", { class: `chip ${isOn ? "" : "off"}`, href: isOn && link({ offset: to }), "data-key": key }, sign);
  const span = found.total > PAGE ? `${number(offset + 1)}–${number(offset + found.rows.length)} of ` : "";
  filters.replaceChildren(...chips, el("span", "spacer"),
    el("span", "muted count", `${span}${number(found.total)} episode${found.total === 1 ? "" : "s"}${found.files_left ? " so far" : ""}`),
    turning(Math.max(offset - PAGE, 0), "ArrowLeft", "←", offset > 0),
    turning(offset + PAGE, "ArrowRight", "→", offset + PAGE < found.total));
  const sorting = (name, title) => el("a", { href: link({ sort: sort === `-${name}` ? name : `-${name}` }) },
    title, sort === name ? " ↑" : sort === `-${name}` ? " ↓" : "");
  results.replaceChildren(found.total ? rowsOf(found.rows, run, full, sorting) : el("p", "empty", "No episode matches."));
  return frame;
}

export async function task(runs, { run, task: key }) {
  const found = await Promise.all(runs.map((_, index) => get(`${index}/episodes`, { q: `task=${key}`, sort: "step", limit: 5000 })));
  const series = runs.flatMap(({ name }, index) => ["train", "eval"].map((split) => {
    const steps = Map.groupBy(found[index].rows.filter((row) => row.split === split && row.reward != null), (row) => row.step);
    const points = [...steps].map(([step, rows]) => [step, mean(rows.map((row) => row.reward))]);
    return { name: `${name}, ${split}`, colour: colourOf(index), points };
  }));
  const { rows, total } = found[run];
  return el("div", {},
    el("div", "bar", el("h1", {}, "One task across steps"), el("span", "muted", rows[0]?.origin), el("span", "spacer"),
      runs.length > 1 && tabs({ ...runs.map(({ name }) => name) }, run, (other) => address("task", { run: other, task: key }))),
    rows.length > 0 && el("p", "card asked", rows[0].prompt),
    chart("Mean reward", series, { width: 1100, from: 0 }),
    el("h2", {}, total > rows.length ? `The first ${number(rows.length)} of ${number(total)} episodes` : "Episodes"),
    rows.length ? rowsOf(rows, run, runs[run].full_reward) : el("p", "empty", "This run has not played it."));
}
