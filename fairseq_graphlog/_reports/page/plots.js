// Curves over the trainer's steps: the loss, and those of one layer. A point is [step, value].

const NOT_FINITE = "#a020c0";
const ZERO = "#1c2634";

const signed = (value) => (value < 0 ? "−" : "") + written(Math.abs(value), "magnitude");
const exact = (value) => (!Number.isFinite(value) || !value || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e4)
  ? signed(value) : value.toExponential(2).replace(/^-/, "−"));
const stepText = (step) => step.toLocaleString("en");

// Lays the steps from `first` to `last` between two x. Each step has the same width.
function stepAxis([first, last], left, right) {
  const unit = (right - left) / (last - first + 1);
  return {
    first, last, left, right, unit,
    has: (step) => step !== null && step >= first && step <= last,
    x: (step) => left + (step - first + 0.5) * unit,
    stepAt: (x) => Math.min(Math.max(Math.floor(first + (x - left) / unit), first), last),
  };
}

// Returns round numbers from `low` to `high`, about `count` of them at most.
function roundNumbers(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const start = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - start + 1 }, (_, i) => +((start + i) * gap).toPrecision(12));
}

function stepTicks(axis, y) {
  const room = 36 + 7 * stepText(axis.last).length;
  return roundNumbers(axis.first, axis.last, Math.max((axis.right - axis.left) / room, 1.5), 1)
    .map((step) => svg("text", { x: Math.min(axis.x(step), axis.right + 14 - 3.3 * stepText(step).length), y, "text-anchor": "middle" }, stepText(step)));
}

// Values that span decades get a log scale. If some are not positive, it is linear around 0.
function valueScale(values, top, bottom) {
  const sizes = values.map(Math.abs).filter(Boolean).sort((a, b) => a - b);
  const middle = sizes[sizes.length >> 1];
  let [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const isLog = low > 0 && high > 20 * low;
  const isBent = low <= 0 && sizes.at(-1) > 50 * middle;
  if (!isLog && !isBent) { // a ripple must not look like a slope
    const slack = Math.max(0.1 * (sizes.at(-1) ?? 10) - (high - low), 0) / 2;
    [low, high] = [low < 0 ? low - slack : Math.max(low - slack, 0), high + slack];
  }
  const bend = isLog ? Math.log10 : isBent ? (value) => Math.asinh(value / middle) : (value) => value;
  const y = (value) => bottom - ((bottom - top) * (bend(value) - bend(low))) / (bend(high) - bend(low));
  const count = (bottom - top) / 15;
  const round = isLog ? roundNumbers(bend(low), bend(high), count, 1).map((power) => +`1e${power}`)
    : isBent ? [0, middle, -middle].map((value) => +value.toPrecision(1)) : roundNumbers(low, high, count);
  const ticks = [];
  for (const value of [...round, ...(round.length < 2 || isBent ? [high, low] : [])]) {
    if (value >= low && value <= high && ticks.every((other) => Math.abs(y(other) - y(value)) > 11)) ticks.push(value);
  }
  return { y, ticks };
}

// `lines` has each line's points, by its class. A value off the scale is a mark at the edge.
function drawLines(lines, axis, top, bottom, isOnScale = Number.isFinite) {
  const shown = Object.entries(lines).map(([name, points]) => [name, points.filter(([step]) => axis.has(step))]);
  const points = shown.flatMap(([, each]) => each);
  const offScale = new Map(points.filter(([, value]) => !isOnScale(value)).map(([step, value]) => [`${Math.round(axis.x(step))} ${value === 0}`, [step, value]]));
  const marks = [...offScale.values()].map(([step, value]) => svg("rect",
    { class: value === 0 ? "zero" : "nan", x: axis.x(step) - 1.5, y: value === 0 ? bottom + 2 : top - 6, width: 3, height: 4, fill: value === 0 ? ZERO : NOT_FINITE }));
  const values = points.map(([, value]) => value).filter(isOnScale);
  if (!values.length) return marks;
  const { y, ticks } = valueScale(values, top, bottom);
  const path = (each) => each.map(([step, value], i) => {
    if (!isOnScale(value)) return "";
    const spot = `${axis.x(step).toFixed(1)} ${y(value).toFixed(1)}`;
    return i && isOnScale(each[i - 1][1]) ? `L${spot}` : `M${spot}h0.1`; // a lone point is a dot
  }).join("");
  return [
    ...ticks.flatMap((value) => [
      svg("line", { class: "rule", x1: axis.left, x2: axis.right, y1: y(value), y2: y(value) }),
      svg("text", { x: axis.left - 5, y: y(value) + 3, "text-anchor": "end" }, signed(value))]),
    ...shown.map(([name, each]) => svg("path", { class: name, d: path(each) })), ...marks];
}

// A dashed line at each warning, and a solid one at the step that was asked for.
function drawMoments(axis, y1, y2, at) {
  const line = (name, step) => (axis.has(step) ? [svg("line", { class: name, x1: axis.x(step), x2: axis.x(step), y1, y2 })] : []);
  return [...data.findings.filter(({ isWarning }) => isWarning).flatMap(({ step }) => line("alarm", step)), ...line("now", at)];
}
