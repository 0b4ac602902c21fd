// A branch as the tokens that the model read and wrote.

import { forkBefore, isTurn, pathTo } from "./conversation.js";
import { dot, el, hideTip, number, percent, showTip, signed } from "./dom.js";

export const COLOURINGS = { author: "Author", logprob: "Log-probability", advantage: "Advantage" };

const AUTHORS = { prompt: "--muted", template: "--series-4", user: "--series-5", tool: "--series-1", policy: "--accent", demonstration: "--accent" };
const SUREST_TO_LEAST = 5;

const tint = (variable, strength) => `color-mix(in srgb, var(${variable}) ${Math.round(100 * strength)}%, transparent)`;

export function tokens(episode, leaf, colouring) {
  const starts = [];
  episode.segments.reduce((count, segment) => (starts.push(count), count + (isTurn(segment) ? segment.ids.length : 0)), 0);
  const largest = episode.advantages.reduce((most, each) => Math.max(most, Math.abs(each)), 1);
  const byLogprob = (logprob) => tint("--bad", 0.05 + 0.6 * Math.min(-logprob / SUREST_TO_LEAST, 1));
  const byAdvantage = (advantage) => tint(advantage > 0 ? "--good" : "--bad", (0.5 * Math.abs(advantage)) / largest);
  const facts = new Map();
  const path = pathTo(episode, leaf);

  const spans = path.map((index) => {
    const segment = episode.segments[index];
    const versions = segment.versions.flatMap(([version, count]) => Array(count).fill(version));
    return [forkBefore(episode, index), segment.pieces.map((piece, place) => {
      const logprob = segment.logprobs[place];
      const advantage = isTurn(segment) ? episode.advantages[starts[index] + place] : undefined;
      const background = {
        author: tint(AUTHORS[segment.author], place % 2 ? 0.16 : 0.28),
        logprob: logprob != null && byLogprob(logprob),
        advantage: advantage != null && byAdvantage(advantage),
      }[colouring];
      const span = el("span", { class: `token ${background ? "" : "muted"}`, style: background ? { background } : {} }, piece.replaceAll("\n", "↵\n"));
      facts.set(span, () => ({
        token: JSON.stringify(piece), id: String(segment.ids[place]), author: segment.author,
        "log-probability": logprob != null && `${number(logprob)} (${percent(Math.exp(logprob))})`,
        advantage: advantage != null && signed(advantage),
        "weights of step": versions[place] != null && String(versions[place]),
      }));
      return span;
    })];
  });

  const legend = {
    author: [...new Set(path.map((index) => episode.segments[index].author))].map((author) => [tint(AUTHORS[author], 0.6), author]),
    logprob: [0, -1, -2.3, -SUREST_TO_LEAST].map((logprob) => [byLogprob(logprob), `${Math.round(100 * Math.exp(logprob))}% likely`]),
    advantage: episode.advantages.length
      ? [[byAdvantage(largest), "made likelier"], [byAdvantage(-largest), "made less likely"]]
      : [["transparent", "This episode was not trained on."]],
  }[colouring] ?? [];
  return el("div", "card",
    el("div", "bar legend", legend.map(([colour, title]) => el("span", {}, dot(colour), title))),
    el("div", {
      class: "tokens",
      onmouseleave: hideTip,
      onmousemove(event) {
        const known = facts.get(event.target)?.();
        if (!known) return hideTip();
        showTip(event, Object.entries(known).map(([name, value]) => value && el("div", "entry", name, el("b", {}, value))));
      },
    }, spans));
}
