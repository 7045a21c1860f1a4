"use strict";
// The data, and the few tools that the other files share. Text is only ever set as text.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function filled(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat());
  return element;
}
const html = (tag, ...rest) => filled(document.createElement(tag), ...rest);
const svg = (tag, ...rest) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

// Messages put names from the code between backticks.
const withCode = (text) => text.split(/`([^`]+)`/).map((piece, i) => (i % 2 ? html("code", {}, piece) : piece));

// Numbers that also show as a share of the whole step. Time is the sum of those that were measured.
const measured = (...names) => data.metrics.filter(({ name }) => names.includes(name));
const TIMES = measured("forward_ms", "backward_ms");
const TIME_RULE = TIMES.map(({ title }) => title.toLowerCase()).join(" + ");
const METRICS = data.metrics.flatMap((metric) => (metric !== TIMES.at(-1) ? [metric] : [
  ...(TIMES.length > 1 ? [metric] : []),
  { ...metric, name: "time", title: TIME_RULE[0].toUpperCase() + TIME_RULE.slice(1), whole: TIMES.reduce((sum, { whole }) => sum + +whole, 0) },
]));
const hasShare = ({ name }) => name === "time" || name === "kept_bytes";
const shareOf = (value, metric) => value / (+metric.whole || 1);

function named(values) {
  const numbers = Object.fromEntries(data.metrics.map(({ name }, i) => [name, values[i] == null ? null : +values[i]]));
  const times = TIMES.map(({ name }) => numbers[name]);
  return { ...numbers, time: times.includes(null) ? null : times.reduce((a, b) => a + b, 0) };
}

// views.py and document.py describe a view, a figure, a part and a row.
for (const key of ["rows", "foldedRows"]) {
  data[key] = data[key].map((row) => ({ marks: [], ownMarks: [], members: [], ...row, numbers: named(row.values) }));
}
const WHOLE = "(model)";
const rowOf = (name) => data.rows.find(({ module }) => (module || WHOLE) === name);
const [firstView] = data.views;
const layoutOf = (figure) => data.layouts[figure.layout];
const trailTo = (view) => (view.parent < 0 ? [view] : [...trailTo(data.views[view.parent]), view]);

function freeName(name, taken) {
  let free = name;
  for (let count = 2; taken.has(free); count++) free = `${name}(${count})`;
  return free;
}

// A view's address is its module's name, or else its path from the nearest module.
const viewAt = new Map();
for (const view of data.views) {
  const label = view.label.replace(" × ", "_x");
  const name = view === firstView ? "" : view.module || [data.views[view.parent].address, label].filter(Boolean).join("/");
  viewAt.set((view.address = freeName(name, viewAt)), view);
  for (const figure of view.figures) {
    figure.parts = figure.parts.map((part) => (
      { causes: [], marks: [], weights: [], ...part, ...data.looks[part.look], view, card: data.cards[part.card], numbers: named(part.values) }
    ));
    const ids = new Set();
    // The view's own parts come first, so that they have the same ids at each level of detail.
    for (const part of [...figure.parts].sort((a, b) => b.isOwn - a.isOwn)) {
      ids.add((part.id = freeName(part.module || part.lines[0], ids)));
    }
  }
}

// Each part once. A first view with more detail also shows parts of the views below it.
const ownParts = data.views.flatMap((view) => view.figures[0].parts.filter((part) => part.isOwn));

const parentOf = (name) => name.split(".").slice(0, -1).join(".");
const tailOf = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);

function written(value, unit) {
  if (value === null) return "";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : "inf";
  const short = (number) => String(+number.toPrecision(3));
  const scaled = (base, names) => {
    const power = Math.min(Math.floor(Math.log(Math.max(value, 1) * 1.0005) / Math.log(base)), 4);
    return short(value / base ** power) + names[power];
  };
  if (unit === "count") return scaled(1000, ["", "K", "M", "G", "T"]);
  if (unit === "bytes") return scaled(1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
  if (unit === "ms") return `${value.toFixed(2)} ms`;
  if (unit === "share") return value > 0 && value < 5e-4 ? "<0.1%" : `${(100 * value).toFixed(1)}%`;
  return value && (value < 1e-3 || value >= 1e4) ? value.toExponential(1).replace(".0e", "e") : short(value);
}
