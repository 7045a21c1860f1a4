// Draws one box's parts where Graphviz put them, in the chosen colours.

// Each step of a scale has its upper limit. They are the same for every model and every run.
const SHARES = [
  [0.001, "#fbf9e0", "under 0.1%"], [0.01, "#fdf0b8", "to 1%"], [0.03, "#fbd576", "to 3%"],
  [0.1, "#f6a543", "to 10%"], [0.3, "#df6a1f", "to 30%"], [Infinity, "#8f3a0c", "more"],
];
const SIZES = [
  [1e-8, "#1f4e9c", "under 1e-8"], [1e-6, "#5b93d3", "to 1e-6"], [1e-4, "#aecdea", "to 1e-4"],
  [1e-2, "#dfeee9", "to 0.01"], [1, "#fbf3c9", "to 1"], [100, "#fbc776", "to 100"],
  [1e4, "#ea8136", "to 1e4"], [Infinity, "#8f3a0c", "more"],
];
const COLOURINGS = [
  { title: "Status" },
  { title: "Time", metrics: ["forward_ms", "backward_ms"], scale: SHARES, what: "Share of the step's time" },
  { title: "Kept memory", metrics: ["kept_bytes"], scale: SHARES, what: "Share of what is kept for backward" },
  { title: "Size of outputs", metrics: ["output_rms"], scale: SIZES, what: "RMS of the output" },
  { title: "Size of gradients", metrics: ["gradient_rms"], scale: SIZES, what: "RMS of the weights' gradient" },
];
const UNMEASURED = "#ffffff";
const MARGIN = 14;

const metricsOf = (colouring) => data.metrics.filter(({ name }) => colouring.metrics.includes(name));

function fillOf(part, colouring) {
  if (!colouring.scale) return part.fill;
  const metrics = metricsOf(colouring).filter(({ name }) => part.numbers[name] !== null);
  if (!metrics.length) return UNMEASURED;
  const sum = (list, term) => list.reduce((total, metric) => total + term(metric), 0);
  const whole = colouring.scale === SHARES ? sum(metricsOf(colouring), (metric) => +metric.whole) : 1;
  const value = sum(metrics, ({ name }) => part.numbers[name]) / (whole || 1);
  return Number.isFinite(value) ? colouring.scale.find(([limit]) => value < limit)[1] : data.colours.NaN;
}

function inkOn(fill) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(fill.slice(at, at + 2), 16));
  return 0.3 * red + 0.6 * green + 0.1 * blue < 120 ? "#ffffff" : "#1c2634";
}

function drawLegend(colouring) {
  const { cause, ...statuses } = data.colours;
  const entries = colouring.scale
    ? [...colouring.scale.map(([, fill, text]) => [text, fill]), ["not measured", UNMEASURED]]
    : [["cause of a warning", cause], ...Object.entries(statuses)];
  if (colouring.scale === SIZES) entries.push(["NaN or inf", statuses.NaN]);
  const swatch = ([text, fill]) => html("li", {}, html("i", { style: `background: ${fill}` }), text);
  const heading = colouring.what ? [html("li", {}, `${colouring.what}:`)] : [];
  byId("legend").replaceChildren(...heading, ...entries.map(swatch));
}

// `controls` gives a part's element the attributes that make it a button.
function drawView(view, colouring, controls) {
  const layout = data.layouts[view.layout];
  const parts = partsOf(view);
  if (!layout) return parts.map((part) => (part.element = listedPart(part, colouring, controls(part))));
  const [width, height] = layout.size.map((side) => side + 2 * MARGIN);
  const tip = svg("marker", { id: "tip", viewBox: "0 0 8 6", refX: 8, refY: 3, markerWidth: 8, markerHeight: 6, orient: "auto" },
    svg("path", { d: "M0 0L8 3L0 6z", fill: "#5b6b7f" }));
  const frames = Object.entries(layout.frames).map(([number, [x, y, width, height]]) =>
    svg("rect", { class: "frame", x, y, width, height, rx: 10, click: controls(parts[number]).click }));
  const arrows = Object.entries(layout.arrows).flatMap(([number, { path, labelAt }]) => {
    const { style, shape } = data.arrows[view.arrows][number];
    const d = `M${path.slice(0, 2)}C${path.slice(2, -2)}L${path.slice(-2)}`;
    const label = labelAt ? [svg("text", { class: "shape", x: labelAt[0], y: labelAt[1] + 3, "text-anchor": "middle" }, shape)] : [];
    return [svg("path", { class: `arrow ${style}`, d }), ...label];
  });
  const boxes = parts.map((part, number) =>
    (part.element = drawnPart(part, layout.boxes[number], number in layout.frames, colouring, controls(part))));
  return [svg("svg", { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}` }, tip, frames, arrows, boxes)];
}

function classesOf(part) {
  return `part ${part.causes.length ? "cause" : ""} ${part.status === "not run" ? "idle" : ""}`;
}

function drawnPart(part, [x, y, width, height], isTitle, colouring, controls) {
  const fill = fillOf(part, colouring);
  const isBare = isTitle && (!colouring.scale || fill === UNMEASURED);
  const outline = { x, y, width, height, rx: part.kind === "parameter" ? 0 : 7 };
  const text = {
    x: isTitle ? x + 5 : x + width / 2,
    "text-anchor": isTitle ? "start" : "middle",
    fill: inkOn(isBare ? UNMEASURED : fill),
  };
  const hasInside = part.inner >= 0 && !isTitle; // a second outline says that there is more
  return svg("g", { class: `${classesOf(part)} ${isTitle ? "title" : ""}`, role: "button", tabindex: 0, ...controls },
    hasInside ? [svg("rect", { ...outline, class: "under", x: x + 3, y: y + 3 })] : [],
    svg("rect", { ...outline, class: "face", fill: isBare ? "transparent" : fill }),
    part.lines.map((line, number) => svg("text", { ...text, y: y + 18 + 13 * number }, line)));
}

function listedPart(part, colouring, controls) {
  const fill = fillOf(part, colouring);
  const [title, ...details] = part.lines;
  const style = `background: ${fill}; color: ${inkOn(fill)}`;
  return html("button", { class: classesOf(part), style, ...controls },
    title, details.map((line) => html("small", {}, line)));
}
