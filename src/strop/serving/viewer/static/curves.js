// The metrics of all runs.

import { chart } from "./chart.js";
import { address, colourOf, dot, duration, el, get, number, percent, tabs } from "./dom.js";

const STOPS = { finished: 2, tool_ended: 5, max_turns: 4, max_tokens: 1, max_context: 7, outage: 3 };
const SHARE = { format: percent, from: 0 };
const TIME = { format: (seconds) => (seconds ? duration(seconds) : "0"), from: 0 };

export async function curves(runs, parameters) {
  const metrics = await Promise.all(runs.map((_, index) => get(`${index}/metrics`)));
  const hidden = new Set((parameters.hide ?? "").split(",").filter(Boolean).map(Number));
  const shown = runs.map((run, index) => ({ ...run, index, lines: metrics[index] })).filter(({ index }) => !hidden.has(index));
  const smoothing = Number(parameters.smoothing) || 0;
  const names = [...new Set(shown.flatMap(({ lines }) => lines.flatMap((line) =>
    Object.keys(line).filter((name) => typeof line[name] === "number"))))].filter((name) => name !== "step").sort();

  // A click opens the step's episodes, in the run that was last looked at if it has that step.
  const opening = (candidates, split) => (step) => {
    const own = candidates.filter(({ lines }) => lines.some((line) => line.step === step));
    const run = (own.find(({ index }) => index === Number(parameters.run)) ?? own[0]).index;
    location.hash = address("episodes", { run, split, q: `step=${step}` });
  };
  const pointsOf = (lines, read) => lines
    .map((line) => [line.step, ...[read(line)].flat().filter(Number.isFinite)]).filter((point) => point.length > 1);
  const plot = (title, metric, options = {}) => {
    const read = typeof metric === "string" ? (line) => line[metric] : metric;
    const split = options.split ?? (String(metric).startsWith("eval/") ? "eval" : "train");
    const series = shown.map(({ name, index, lines }) => ({ name, colour: colourOf(index), points: pointsOf(lines, read) }));
    return chart(title, series, { smoothing: split === "eval" ? 0 : smoothing, onStep: opening(shown, split), ...options });
  };
  const each = (prefix, title, options) => names.filter((name) => name.startsWith(prefix))
    .map((name) => plot(title + name.slice(prefix.length), name, options));
  const stops = (run) => chart(shown.length > 1 ? run.name : "Stop reasons", Object.entries(STOPS)
    .filter(([reason]) => run.lines.some((line) => "entropy" in line && line[`stop/${reason}`]))
    .map(([reason, colour]) => ({
      name: reason, colour: colourOf(colour), points: pointsOf(run.lines, (line) => line[`stop/${reason}`] / line.episodes),
    })), { stacked: true, format: percent, onStep: opening([run], "train") });

  const sections = {
    "Your choice": [parameters.metric && plot(parameters.metric, parameters.metric)],
    Reward: [
      plot("Mean reward", "reward/mean"),
      plot("Held-out reward", (line) => ["mean", "low", "high"].map((name) => line[`eval/reward/${name}`]), { split: "eval" }),
      plot("Tied groups", (line) => line["groups/tied"] / line.groups, SHARE),
      each("reward_parts/", "Part: "),
      each("eval/pass@", "Held-out pass@", SHARE).slice(1),
      plot("Held-out loss", "eval/loss"),
    ],
    "Tools and turns": [
      plot("Episodes that use a tool", "tools/use_rate", SHARE),
      plot("Calls that fail", (line) => 1 - line["tools/ok"] / line["tools/calls"], SHARE),
      plot("Tokens in an episode", (line) => line["tokens/sampled"] / line.episodes, { from: 0 }),
      shown.length === 1 && stops(shown[0]),
    ],
    "Stop reasons": shown.length > 1 ? shown.map(stops) : [],
    Learning: [
      plot("Entropy", "entropy", { from: 0 }),
      plot("Gap between sampler and learner", "logprob_gap/mean", { from: 0 }),
      plot("Gradient norm", "grad_norm", { from: 0 }),
      plot("Loss", "loss"), plot("KL from the reference", "kl"), plot("KL from the teacher", "distill"),
    ],
    Time: [plot("Step", "time/step_s", TIME), plot("Sampling", "time/rollout_s", TIME), plot("Training", "time/train_s", TIME)],
  };

  const toggling = (index) => address("curves", {
    ...parameters, hide: runs.map((_, other) => other).filter((other) => hidden.has(other) !== (other === index)).join(),
  });
  const drawn = Object.entries(sections).map(([title, charts]) => [title, charts.flat().filter(Boolean)]).filter(([, own]) => own.length);
  return el("div", {},
    el("div", "bar",
      runs.map((run, index) => el("a", { class: `chip ${hidden.has(index) ? "off" : ""}`, href: toggling(index), title: run.model },
        dot(colourOf(index)), el("b", {}, run.name), el("span", "muted", `step ${number(metrics[index].at(-1)?.step ?? 0)}`))),
      el("span", "spacer"),
      el("select", { "aria-label": "Another metric", onchange: ({ target }) => { location.hash = address("curves", { ...parameters, metric: target.value }); } },
        el("option", { value: "" }, "Another metric…"),
        names.map((name) => el("option", { selected: name === parameters.metric }, name))),
      tabs({ 0: "Raw", 0.6: "Smooth", 0.95: "Trend" }, smoothing, (value) => address("curves", { ...parameters, smoothing: value }))),
    drawn.map(([title, charts]) => el("section", {}, el("h2", {}, title), el("div", "charts", charts))),
    !drawn.length && el("p", "empty", shown.length ? "No step has finished yet. This page will follow the run." : "Every run is hidden."));
}
