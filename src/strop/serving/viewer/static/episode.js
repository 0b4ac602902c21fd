// One episode, and a group of them side by side.

import { conversation, leavesOf, splitAtPrompt } from "./conversation.js";
import { address, duration, el, episodeAt, get, mean, number, rewardBadge, signed, stopBadge, tabs } from "./dom.js";
import { COLOURINGS, tokens } from "./tokens.js";

const facts = (title, entries) => entries.length > 0 && el("section", "card facts", el("h3", {}, title),
  el("dl", {}, entries.map(([name, value]) => [el("dt", {}, name), el("dd", value.length > 40 ? "wide" : "", value)])));

export async function episode(runs, parameters) {
  const { run, split, step, row, view = "conversation", colour = "author" } = parameters;
  const own = await get(`${run}/episode`, { split, step, row });
  const { total } = await get(`${run}/episodes`, { q: `split=${split} step=${step}`, limit: 0 });
  const leaves = leavesOf(own);
  const leaf = leaves.includes(Number(parameters.leaf)) ? Number(parameters.leaf) : leaves.at(-1);
  const link = (changes) => address("episode", { ...parameters, ...changes });
  const turns = own.segments.filter((segment) => ["policy", "demonstration"].includes(segment.author));
  const moving = (to, key, sign) => el("a", {
    class: `chip ${to >= 0 && to < total ? "" : "off"}`, href: to >= 0 && to < total && link({ row: to, leaf: null }), "data-key": key,
  }, sign);
  return el("div", {},
    el("div", "bar",
      el("h1", {}, `Step ${step}, row ${row}`), rewardBadge(own.reward, runs[run].full_reward), stopBadge(own.stop_reason),
      el("span", "muted", `${runs[run].name} · ${split === "eval" ? "evaluation" : "training"} · ${own.origin}`), el("span", "spacer"),
      el("a", { class: "chip", href: address("group", { run, split, step, group: own.group }) }, "Its group"),
      el("a", { class: "chip", href: address("task", { run, task: own.task_key }) }, "Its task across steps"),
      moving(Number(row) - 1, "ArrowLeft", "←"), moving(Number(row) + 1, "ArrowRight", "→")),
    el("div", "columns",
      el("div", {},
        el("div", "bar",
          tabs({ conversation: "Conversation", tokens: "Tokens" }, view, (other) => link({ view: other })),
          view === "tokens" && tabs(COLOURINGS, colour, (other) => link({ colour: other })),
          el("span", "spacer"),
          leaves.length > 1 && tabs(Object.fromEntries(leaves.map((each, index) => [each, `⑂ Branch ${index + 1}`])), leaf, (other) => link({ leaf: other }))),
        view === "tokens" ? tokens(own, leaf, colour) : conversation(own, leaf)),
      el("aside", {},
        facts("Reward", [
          ["total", number(own.reward)],
          ...Object.entries(own.reward_parts).map(([name, value]) => [name, number(value)]),
          ...(own.turn_rewards.length ? [["by turn", own.turn_rewards.map((each) => number(each)).join(", ")]] : []),
          ...(own.advantages.length ? [["advantage", signed(mean(own.advantages))]] : []),
        ]),
        facts("Cost", [
          ["turns", number(turns.length)],
          ["tokens written", number(turns.reduce((sum, turn) => sum + turn.ids.length, 0))],
          ["in all", duration(own.seconds)],
          ["in turns", duration(turns.reduce((sum, turn) => sum + turn.seconds, 0))],
          ["in calls", duration(own.calls.reduce((sum, call) => sum + call.seconds, 0))],
        ]),
        facts("Notes", Object.entries(own.notes)),
        facts("Task", own.task))));
}

export async function group(runs, { run, split, step, group: id }) {
  const episodes = await get(`${run}/group`, { split, step, group: id });
  const [first] = episodes;
  const rewards = episodes.map(({ reward }) => reward).filter((reward) => reward != null);
  return el("div", {},
    el("div", "bar", el("h1", {}, `Step ${step}, a group of ${episodes.length}`),
      el("span", "muted", `${runs[run].name} · ${first.origin} · mean reward ${number(mean(rewards))}`),
      rewards.length > 1 && new Set(rewards).size === 1 && el("span", "badge middling", "tied"), el("span", "spacer"),
      el("a", { class: "chip", href: address("task", { run, task: first.task_key }) }, "Its task across steps")),
    el("div", "prompt", splitAtPrompt(first).prompt),
    el("div", "group", episodes.map((own) => el("article", "card",
      el("a", { class: "bar tight", href: episodeAt(run, { split, step, row: own.row }) },
        rewardBadge(own.reward, runs[run].full_reward), stopBadge(own.stop_reason),
        leavesOf(own).length > 1 && el("span", "badge", `⑂ ${leavesOf(own).length} branches`), el("span", "spacer"),
        own.advantages.length > 0 && el("span", mean(own.advantages) > 0 ? "up" : mean(own.advantages) < 0 ? "down" : "muted",
          `advantage ${signed(mean(own.advantages))}`)),
      splitAtPrompt(own).rest))));
}
