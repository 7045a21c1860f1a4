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

const named = (values) =>
  Object.fromEntries(data.metrics.map(({ name }, i) => [name, values[i] == null ? null : +values[i]]));

// views.py and rows.py describe a view, a part and a row.
function partsOf(view) {
  return (view.unpacked ??= view.parts.map((part) => (
    { ...part, ...data.looks[part.look], view, card: data.cards[part.card], numbers: named(part.values) }
  )));
}

const rowsOf = (rows) => rows.map((row) => ({ ...row, numbers: named(row.values) }));

function trailTo(view) {
  return view.parent < 0 ? [view] : [...trailTo(data.views[view.parent]), view];
}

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
  if (unit === "share") return `${(100 * value).toFixed(1)}%`;
  return value && (value < 1e-3 || value >= 1e4) ? value.toExponential(1).replace(".0e", "e") : short(value);
}
