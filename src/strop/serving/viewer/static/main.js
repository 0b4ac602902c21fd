// Shows the page that the address names, and shows it again when a run has changed.

import { curves } from "./curves.js";
import { address, el, get, hideTip, tabs } from "./dom.js";
import { episode, group } from "./episode.js";
import { table, task } from "./table.js";

const PAGES = { curves, episodes: table, episode, group, task };
const LIVE = ["curves", "episodes", "task"];
const POLL_MS = 1500;
const main = document.querySelector("main");
let runs = [];
let latest = 0;

function place() {
  const [name, search] = location.hash.slice(1).split("?");
  return [Object.hasOwn(PAGES, name) ? name : "curves", { run: 0, ...Object.fromEntries(new URLSearchParams(search)) }];
}

async function show() {
  const [name, parameters] = place();
  const turn = ++latest;
  document.querySelector("nav").replaceChildren(
    tabs({ curves: "Curves", episodes: "Episodes" }, name === "curves" ? name : "episodes", (page) =>
      address(page, { run: parameters.run })));
  const page = await PAGES[name](runs, parameters).catch((error) => el("p", "problem", error.message));
  if (turn !== latest) return;
  hideTip();
  // A page returns the same element again if it has a control that must keep the focus.
  if (main.firstChild !== page) main.replaceChildren(page);
}

async function poll() {
  const status = document.getElementById("status");
  try {
    const before = runs;
    runs = await get("runs");
    const left = runs.reduce((sum, run) => sum + run.files_left, 0);
    status.textContent = left ? `Reading, ${left.toLocaleString("en")} files to go` : "Live";
    status.className = left ? "busy" : "live";
    const problems = runs.flatMap((run) => run.problems).slice(0, 5);
    document.getElementById("problems").replaceChildren(...problems.map((text) => el("p", "problem", text)));
    const isDue = LIVE.includes(place()[0]) || main.querySelector(":scope > .problem");
    if (!before.length || (isDue && JSON.stringify(before) !== JSON.stringify(runs))) await show();
  } catch {
    status.textContent = "Not connected";
    status.className = "";
  }
  setTimeout(poll, POLL_MS);
}

const root = document.documentElement;
root.style.colorScheme = localStorage.getItem("theme") ?? "";
document.getElementById("theme").addEventListener("click", () => {
  const isDark = (root.style.colorScheme || (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.setItem("theme", (root.style.colorScheme = isDark ? "light" : "dark"));
});

addEventListener("hashchange", async ({ oldURL, newURL }) => {
  await show();
  if (oldURL.split("?")[0] !== newURL.split("?")[0]) scrollTo(0, 0);
});

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.metaKey || event.ctrlKey || event.altKey) return;
  const control = main.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (!control) return;
  event.preventDefault();
  control.matches("input") ? control.focus() : control.click();
});

poll();
