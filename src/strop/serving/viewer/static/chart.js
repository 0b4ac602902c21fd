// A chart of values by step. Each series has a name, a colour, and points of [step, value, low?, high?].

import { dot, el, hideTip, number, showTip, svg } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [46, 12, 8, 22];

function ticks(low, high, least = 0) {
  const rough = (high - low) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, unit * [1, 2, 2.5, 5, 10].find((each) => each * unit >= rough && !(least && each === 2.5)));
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

function range(values) {
  const [low, high] = values.reduce(([a, b], each) => [Math.min(a, each), Math.max(b, each)], [Infinity, -Infinity]);
  return low < high ? [low, high] : [Math.min(low, 0), high > 0 ? high : 1];
}

// A running mean that is not dragged towards zero at its start.
function smoothed(points, weight) {
  let [sum, total] = [0, 0];
  return points.map(([step, value]) => [step, (sum = weight * sum + value) / (total = weight * total + 1)]);
}

export function chart(title, series, { format = number, smoothing = 0, stacked, onStep, width = 330, from } = {}) {
  series = series.filter((each) => each.points.length);
  if (!series.length) return null;
  const height = 160;
  const all = series.flatMap((each) => each.points);
  const [first, last] = range(all.map(([step]) => step));
  const levels = ticks(...(stacked ? [0, 1] : range([...all.flatMap(([, ...values]) => values), ...(from == null ? [] : [from])])));
  const x = (step) => LEFT + ((step - first) / (last - first)) * (width - LEFT - RIGHT);
  const y = (value) => TOP + ((levels.at(-1) - value) / (levels.at(-1) - levels[0])) * (height - TOP - BOTTOM);
  const path = (points) => "M" + points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join("L");
  const band = (points, colour, opacity) => svg("path", {
    d: path([...points.map(([step, , low]) => [step, low]), ...points.map(([step, , , high]) => [step, high]).reverse()]) + "Z",
    style: { fill: colour, opacity },
  });

  const below = new Map();
  const marks = series.map(({ points, colour }) => {
    if (stacked) {
      return band(points.map(([step, share]) => {
        const low = below.get(step) ?? 0;
        below.set(step, low + share);
        return [step, share, low, low + share];
      }), colour, 0.7);
    }
    const ranged = points.filter((point) => point.length === 4);
    return [
      ranged.length > 1 && band(ranged, colour, 0.14),
      smoothing > 0 && svg("path", { class: "line faint", d: path(points), style: { stroke: colour } }),
      svg("path", { class: "line", d: path(smoothed(points, smoothing)), style: { stroke: colour } }),
      points.length <= 12 && !smoothing &&
        points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3, style: { fill: colour } })),
    ];
  });

  const cursor = svg("line", { class: "cursor", y1: TOP, y2: height - BOTTOM, visibility: "hidden" });
  const nearest = (event) => {
    const box = picture.getBoundingClientRect();
    const at = ((event.clientX - box.left) / box.width) * width;
    return all.reduce((best, [step]) => (Math.abs(x(step) - at) < Math.abs(x(best) - at) ? step : best), all[0][0]);
  };
  const picture = svg("svg", {
    viewBox: `0 0 ${width} ${height}`,
    role: "img",
    "aria-label": title,
    class: onStep && "clickable",
    onmousemove(event) {
      const step = nearest(event);
      for (const [name, value] of Object.entries({ x1: x(step), x2: x(step), visibility: "visible" })) cursor.setAttribute(name, value);
      showTip(event, el("b", {}, `Step ${step}`), series.map(({ name, colour, points }) => {
        const point = points.find(([own]) => own === step);
        const interval = point?.length === 4 ? ` (${format(point[2])} to ${format(point[3])})` : "";
        return point && el("div", "entry", dot(colour), name, el("b", {}, format(point[1]) + interval));
      }));
    },
    onmouseleave() { cursor.setAttribute("visibility", "hidden"); hideTip(); },
    onclick: (event) => onStep?.(nearest(event)),
  },
    levels.map((level) => [
      svg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: LEFT - 7, y: y(level) + 3.5, "text-anchor": "end" }, format(Number(level.toPrecision(6)))),
    ]),
    ticks(first, last, 1).filter((step) => step >= first && step <= last).map((step) =>
      svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, number(step))),
    marks, cursor);

  const latest = series.slice(0, 5).map(({ name, colour, points }) =>
    el("span", { title: name }, dot(colour), stacked ? name : format(points.at(-1)[1])));
  return el("figure", "card chart", el("figcaption", {}, el("b", {}, title), el("span", "latest", latest)), picture);
}
