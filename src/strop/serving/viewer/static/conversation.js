// An episode as messages. Only its last branch has those; an earlier one is shown as the model read it.

import { duration, el, number } from "./dom.js";

export const isTurn = ({ author }) => author === "policy" || author === "demonstration";

export function leavesOf({ segments }) {
  const parents = new Set(segments.map(({ parent }) => parent));
  return segments.map((_, index) => index).filter((index) => !parents.has(index));
}

// The numbers of the segments from the root to the leaf.
export function pathTo({ segments }, leaf) {
  const path = [];
  for (let index = leaf; index != null; index = segments[index].parent) path.push(index);
  return path.reverse();
}

// Says so if other branches leave the path just before this segment.
export function forkBefore({ segments }, index) {
  const ways = segments.filter(({ parent }) => parent === segments[index].parent).length;
  return ways > 1 && segments[index].parent != null && el("div", "fork", `⑂ It forks here, ${ways} ways`);
}

const bubble = (kind, title, details, ...body) =>
  el("div", `message ${kind}`, el("div", "who", el("b", {}, title), details), body);

const costOf = (turn) => turn && el("span", {}, `${number(turn.ids.length)} tokens`, turn.seconds > 0 && ` · ${duration(turn.seconds)}`);

function content(value) {
  if (!Array.isArray(value)) return value?.trim() ? el("div", "text", value.trim()) : null;
  return value.map((part) => {
    if (part.type === "text") return content(part.text);
    const url = part.image_url?.url ?? "";
    // Only a picture that the episode holds: any other address would tell somebody that it was looked at.
    return /^data:image\/(png|jpeg|gif|webp);/.test(url)
      ? el("img", { src: url, alt: "An image of the episode" })
      : el("div", "text muted", `[${part.type}] ${url.slice(0, 200)}`);
  });
}

function call({ function: { name, arguments: text }, error, text: written }) {
  if (error) return el("div", "call broken", el("div", "text", written), el("div", "down", error));
  return el("div", "call", el("b", {}, name), el("dl", {}, Object.entries(JSON.parse(text)).map(([key, value]) =>
    [el("dt", {}, key), el("dd", "text", typeof value === "string" ? value : JSON.stringify(value))])));
}

function message(own, turn, outcome) {
  const isFailed = outcome && outcome.status !== "ok";
  const details = [
    costOf(turn),
    isFailed && el("span", "badge bad", outcome.status),
    outcome?.truncated && el("span", "badge middling", "cut"),
    outcome?.seconds > 0 && el("span", {}, duration(outcome.seconds)),
  ];
  return bubble(`${turn ? "policy" : own.role} ${isFailed ? "failed" : ""}`, own.role === "tool" ? `${own.name || "tool"} result` : own.role, details,
    own.reasoning_content && el("details", "reasoning", el("summary", {}, "Reasoning"), content(own.reasoning_content)),
    content(own.content), (own.tool_calls ?? []).map(call));
}

// Turns and calls are matched with messages from the end, since a prompt may have examples of both.
export function splitAtPrompt(episode) {
  const { messages, segments } = episode;
  const path = pathTo(episode, leavesOf(episode).at(-1));
  const turns = path.filter((index) => isTurn(segments[index]));
  const calls = [...episode.calls];
  let start = messages.length;
  const shown = messages.map((own, place) => [own, place]).reverse().map(([own, place]) => {
    const turn = own.role === "assistant" ? turns.pop() : undefined;
    if (turn !== undefined) start = place;
    const last = own.role === "tool" && turns.length ? calls.findLastIndex(({ tool }) => tool === own.name) : -1;
    const [outcome] = last < 0 ? [] : calls.splice(last);
    const since = turn === undefined ? [] : path.filter((index) => index <= turn && index > (turns.at(-1) ?? -1));
    return [since.map((index) => forkBefore(episode, index)).find(Boolean), message(own, segments[turn], outcome)];
  }).reverse();
  const earlier = shown.slice(0, Math.max(start - 1, 0));
  const folded = earlier.length > 0 &&
    el("details", "earlier", el("summary", {}, `${earlier.length} earlier message${earlier.length > 1 ? "s" : ""} of the prompt`), earlier);
  return { prompt: [folded, shown[start - 1]], rest: shown.slice(start) };
}

export function conversation(episode, leaf) {
  if (leaf === leavesOf(episode).at(-1)) return el("div", "conversation", Object.values(splitAtPrompt(episode)));
  return el("div", "conversation", pathTo(episode, leaf).map((index) => {
    const segment = episode.segments[index];
    return [forkBefore(episode, index), segment.author !== "template" &&
      bubble(isTurn(segment) ? "policy" : segment.author, segment.author, isTurn(segment) && costOf(segment), content(segment.text))];
  }));
}
