// What a colour says, and the legend.

// The scales are the same for every model and every run. Shares blend, and sizes go in steps.
const SHARES = [[0, "#ffffff"], [0.01, "#fdf3c4"], [0.1, "#fbcf6b"], [0.3, "#f28a30"], [0.6, "#b8401c"], [1, "#4d1608"]];
const SIZES = [
  [1e-8, "#1f4e9c", "under 1e-8"], [1e-6, "#5b93d3", "to 1e-6"], [1e-4, "#aecdea", "to 1e-4"],
  [1e-2, "#dfeee9", "to 0.01"], [1, "#fbf3c9", "to 1"], [100, "#fbc776", "to 100"],
  [1e4, "#ea8136", "to 1e4"], [Infinity, "#8f3a0c", "more"],
];
const DIFFERENCES = [
  [1e-6, "#aecdea", "under 1e-6"], [1e-5, "#dcebf7", "to 1e-5"], [1e-3, "#fdf0b0", "to 0.001"],
  [1e-2, "#fbcf6b", "to 0.01"], [0.1, "#f28a30", "to 0.1"], [Infinity, "#b8401c", "more"],
];
const UNMEASURED = "#dfe2e7";
// A share of nothing says nothing.
const isMeasured = (metric) => ownParts.some(({ numbers }) => numbers[metric.name] !== null) && (!hasShare(metric) || metric.whole > 0);
const COLOURINGS = [
  ["status", "Status"],
  ["time", "Time", "time", `Share of the whole step's time (${TIME_RULE}):`],
  ["memory", "Kept memory", "kept_bytes", "Share of all that the step keeps for backward:"],
  ["outputs", "Size of outputs", "output_rms", "RMS of the output:"],
  ["gradients", "Size of gradients", "gradient_rms", "RMS of the weights' gradient:"],
  ["difference", "Difference", "difference", "Relative difference from the reference:", DIFFERENCES],
].map(([name, title, source, what, steps = SIZES]) => ({ name, title, what, steps, metric: METRICS.find((each) => each.name === source) }))
  .filter(({ name, metric }) => name === "status" || (metric && isMeasured(metric)));

const channels = (fill) => [1, 3, 5].map((at) => parseInt(fill.slice(at, at + 2), 16));

function blended(share) {
  const step = SHARES.findIndex(([limit]) => share <= limit);
  if (step <= 0) return SHARES.at(step)[1];
  const [[low, from], [high, to]] = SHARES.slice(step - 1);
  const mixed = channels(from).map((value, i) => value + ((channels(to)[i] - value) * (share - low)) / (high - low));
  return `#${mixed.map((value) => Math.round(value).toString(16).padStart(2, "0")).join("")}`;
}

// Returns a part's colour and, as its badge, the number that the colour stands for.
function paintOf(part, { metric, steps }) {
  if (!metric) return { fill: part.fill };
  const value = part.numbers[metric.name];
  if (value === null) return { fill: ["input", "output"].includes(part.kind) ? data.colours.input : UNMEASURED };
  if (hasShare(metric)) return { fill: blended(shareOf(value, metric)), badge: written(shareOf(value, metric), "share") };
  const fill = Number.isFinite(value) ? steps.find(([limit]) => value < limit)[1] : data.colours.NaN;
  return { fill, badge: written(value, metric.unit) };
}

function inkOn(fill) {
  const [red, green, blue] = channels(fill);
  return 0.3 * red + 0.6 * green + 0.1 * blue < 128 ? "#ffffff" : "#1c2634";
}

function drawLegend({ metric, what, steps }, isDrawn) {
  const { colours } = data;
  const box = (text, fill, style) => html("li", {}, html("i", { class: style, style: `background: ${fill}` }), text);
  const line = (...children) => html("li", { class: "wide" }, ...children);
  const arrow = ([style, text]) =>
    line(svg("svg", { width: 22, height: 8 }, svg("path", { class: `arrow ${style}`, d: "M0 4H22" })), text);
  const hasCause = ownParts.some((part) => part.causes.length);
  const cause = "cause of a warning, or has one inside";
  const occurs = ([status]) => [data.looks, data.rows].some((all) => all.some((each) => each.status === status));
  const fills = !metric ? [
    box("module or loop", colours.module), box("op or function", colours.op),
    box("weights", colours.parameter, "square"), box("input or output", colours.input),
    hasCause && box(cause, colours.cause),
    ...Object.entries(data.statuses).filter(occurs)
      .map(([status, text]) => box(`${status}: ${text}`, colours[status], status === "not run" ? "idle" : "")),
  ] : [
    line(what),
    ...(hasShare(metric)
      ? SHARES.map(([share, fill]) => box(`${100 * share}%`, fill))
      : [...steps.map(([, fill, text]) => box(text, fill)), box("NaN or inf", colours.NaN)]),
    box("not measured, or has none", UNMEASURED), box("input or output", colours.input),
    hasCause && box(cause, "#fff", "blamed"),
    occurs(["not run"]) && box("not run", "#fff", "idle"),
  ];
  byId("legend").replaceChildren(...fills.filter(Boolean),
    ownParts.some((part) => part.marks.length) ? box("a warning is about it, or a layer inside", "#fff", "marked") : "",
    box("opens on a click", "#fff", "more"), box("chosen", "#fff", "picked"),
    line(html("b", {}, "×\u00a0N"), "like layers or tensors, or a loop's passes. Numbers cover all N, inside a frame too"),
    ...(isDrawn ? Object.entries(data.arrowStyles).map(arrow) : []));
}
