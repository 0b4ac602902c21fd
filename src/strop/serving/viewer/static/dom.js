// What every page uses. Elements are only ever built here, from nodes and text, so no string is parsed as markup.

export const el = (tag, properties, ...children) => fill(document.createElement(tag), properties, children);

export const svg = (tag, properties, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

function fill(node, properties, children) {
  for (const [name, value] of Object.entries(typeof properties === "string" ? { class: properties } : properties)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const [key, each] of Object.entries(value)) node.style.setProperty(key, each);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child !== false && child != null) node.append(child);
  return node;
}

export async function get(path, parameters = {}) {
  const response = await fetch(`api/${path}?${query(parameters)}`);
  const value = await response.json();
  if (!response.ok) throw new Error(typeof value.detail === "string" ? value.detail : "This address is not valid.");
  return value;
}

const query = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));

export const address = (page, parameters = {}) => `#${page}?${query(parameters)}`;

export const episodeAt = (run, { split, step, row }) => address("episode", { run, split, step, row });

export function number(value, digits = 3) {
  if (value == null) return "–";
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(digits)));
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value, 2);

export const percent = (share) => `${number(100 * share)}%`;

export const duration = (seconds) =>
  !seconds ? "–" : seconds < 1 ? `${number(Math.max(1000 * seconds, 0.1), 2)} ms` : `${number(seconds)} s`;

export const mean = (values) => (values.length ? values.reduce((sum, each) => sum + each, 0) / values.length : null);

export const colourOf = (index) => `var(--series-${index % 8})`;

export const dot = (colour) => el("i", { class: "dot", style: { background: colour } });

export function rewardBadge(reward, full) {
  const kind = reward == null ? "" : reward >= full ? "good" : reward > 0 ? "middling" : "bad";
  return el("span", `badge reward ${kind}`, number(reward));
}

export const stopBadge = (reason) =>
  el("span", `badge ${reason === "outage" ? "bad" : reason.startsWith("max_") ? "middling" : ""}`, reason);

// A row of links, with the one that is chosen marked as current.
export const tabs = (choices, current, hrefOf) =>
  el("div", "tabs", Object.entries(choices).map(([key, title]) =>
    el("a", { href: hrefOf(key), "aria-current": key === String(current) && "true" }, title)));

const tip = document.getElementById("tip");

export function showTip(event, ...children) {
  tip.replaceChildren(el("div", {}, children));
  tip.hidden = false;
  const fits = event.clientX + tip.offsetWidth + 24 < innerWidth;
  tip.style.left = `${fits ? event.clientX + 14 : event.clientX - tip.offsetWidth - 14}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}

export const hideTip = () => { tip.hidden = true; };
