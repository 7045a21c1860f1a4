// The heat map of layers by steps. A cell's colour compares it with its layer's usual level.

// A colour begins at each of these multiples of the usual level. Gradients and updates swing and
// fall in a healthy run, while weights change slowly, unless they start at 0.
const SWINGING = { above: [3, 10, 30, 100, 1000], below: [10, 100, 1000] };
const MEASURES = [
  { name: "gradient_rms", title: "Gradient RMS", ...SWINGING },
  { name: "update_ratio", title: "Update ratio", ...SWINGING },
  { name: "weight_rms", title: "Weight RMS", above: [2, 5, 10, 100, 1000], below: [2, 10, 100] },
];
const ABOVE = ["#fde3a7", "#fbb054", "#ee6c2c", "#c81e1e", "#6b0d12"];
const BELOW = ["#c9def2", "#7fb0e0", "#2f6cb8"];
const USUAL = "#eef1f0";
const PAINT_ORDER = [USUAL, ...BELOW, ZERO, ...ABOVE, NOT_FINITE]; // where cells overlap, the later one shows
const FIRST_SAMPLES = 5; // these have too few before them, and are compared with each other
const THINNEST = 4; // pixels, so that one update shows in a run of a million

const layers = data.run.layers.map((layer, number) => ({ ...layer, number, cells: {} }));
const heatRows = layers.filter(({ isRow }) => isRow);
const isSize = (value) => value > 0 && value < Infinity;

// timeline.py says how the values are packed.
function unpacked(entries, digits) {
  const least = 10 ** (digits - 1);
  let count = 0;
  return entries.map((entry) => {
    if (typeof entry !== "number") return entry === null ? null : +entry;
    count += entry;
    const power = Math.floor(count / (9 * least));
    return ((count - 9 * least * power) / least + 1) * 10 ** power;
  });
}

// Returns a layer's cell at each sampled step, or null. The usual level is the median of the run
// until then, in which a sample counts for the steps since the last. So a warm-up or a slow fall
// stays close to it, and what comes later never changes a colour.
function cellsOf(layer, measure) {
  if (layer.cells[measure.name]) return layer.cells[measure.name];
  const { steps, curves, digits } = data.run;
  const values = unpacked(curves[measure.name][layer.number], digits[measure.name]);
  const early = values.filter(isSize).slice(0, FIRST_SAMPLES).sort((a, b) => a - b);
  const sorted = [];
  let [middle, below, total] = [0, 0, 0]; // the median's place, the weight before it, and all weight
  const add = (value, weight) => {
    let place = 0;
    for (let end = sorted.length; place < end;) {
      const half = (place + end) >> 1;
      if (sorted[half].value <= value) place = half + 1;
      else end = half;
    }
    sorted.splice(place, 0, { value, weight });
    if (total && place <= middle) [middle, below] = [middle + 1, below + weight];
    total += weight;
    while (below > total / 2) below -= sorted[--middle].weight;
    while (below + sorted[middle].weight < total / 2) below += sorted[middle++].weight;
  };
  return (layer.cells[measure.name] = values.map((value, i) => {
    if (value === null) return null;
    if (!isSize(value)) return { step: steps[i], value, fill: value === 0 ? ZERO : NOT_FINITE };
    const ratio = value / (sorted.length < FIRST_SAMPLES ? early[early.length >> 1] : sorted[middle].value);
    add(value, i ? steps[i] - steps[i - 1] : 1);
    const fill = ABOVE[measure.above.findLastIndex((limit) => ratio >= limit)] ?? BELOW[measure.below.findLastIndex((limit) => ratio * limit <= 1)];
    return { step: steps[i], value, ratio, fill: fill ?? USUAL };
  }));
}

// Returns the first cell in sight that reaches the second colour or is not finite; of several, the highest.
function firstToRise(measure, axis) {
  const height = ({ value, ratio }) => ratio ?? (value === 0 ? 0 : Number.MAX_VALUE);
  const risen = heatRows.flatMap((layer) => {
    const cell = cellsOf(layer, measure).find((each) => each && axis.has(each.step) && height(each) >= measure.above[1]);
    return cell ? [{ ...cell, layer, measure }] : [];
  }).sort((a, b) => a.step - b.step || height(b) - height(a));
  return risen.length ? { ...risen[0], count: risen.filter(({ step }) => step === risen[0].step).length } : null;
}

// A cell reaches from its step to the next sampled one, so that nothing shows before it was seen.
function cellSpan(column, axis) {
  const { steps } = data.run;
  const [start, end] = [steps[column], steps[column + 1] ?? steps[column] + 1].map((step) => axis.x(step) - axis.unit / 2);
  if (steps[column] > axis.last || end <= axis.left + 1e-6) return null;
  const left = Math.min(Math.floor(Math.max(start, axis.left)), axis.right - THINNEST);
  return [left, Math.max(Math.floor(Math.min(end, axis.right)) - left, THINNEST)];
}

function paintHeat(measure, axis, rowHeight) {
  const [width, height, density] = [axis.right, rowHeight * heatRows.length, Math.ceil(devicePixelRatio)];
  const sheet = html("canvas", { width: width * density, height: height * density, style: `width: ${width}px; height: ${height}px` });
  const pen = sheet.getContext("2d");
  pen.scale(density, density);
  pen.fillStyle = "#b4bdc9"; // the stripes that show where there is no point
  for (let x = axis.left; x < axis.right; x += 4) pen.fillRect(x, 0, 1, height);
  const spans = data.run.steps.map((_, column) => cellSpan(column, axis));
  const bars = new Map(PAINT_ORDER.map((fill) => [fill, []])); // neighbours of one colour are one bar
  heatRows.forEach((layer, row) => cellsOf(layer, measure).forEach((cell, column) => {
    if (!cell || !spans[column]) return;
    const [[left, wide], last] = [spans[column], bars.get(cell.fill).at(-1)];
    if (last?.row === row && last.right >= left) last.right = left + wide;
    else bars.get(cell.fill).push({ row, left, right: left + wide });
  }));
  for (const [fill, each] of bars) {
    pen.fillStyle = fill;
    for (const { row, left, right } of each) pen.fillRect(left, row * rowHeight, right - left, rowHeight);
  }
  if (rowHeight > 7) heatRows.forEach((_, row) => pen.clearRect(0, (row + 1) * rowHeight - 1, width, 1));
  return sheet;
}

// Where the rows are too thin for all their names, those of `wanted` come first.
function rowNames(axis, rowHeight, wanted, classOf) {
  const taken = [];
  const middle = (layer) => Math.min(Math.max((heatRows.indexOf(layer) + 0.5) * rowHeight, 5), heatRows.length * rowHeight - 5);
  for (const layer of [...wanted, ...heatRows]) {
    if (layer?.isRow && taken.every((other) => Math.abs(middle(other) - middle(layer)) >= 10)) taken.push(layer);
  }
  return taken.flatMap((layer) => [
    svg("text", { class: classOf(layer), x: axis.left - 7, y: middle(layer) + 3.5, "text-anchor": "end" }, tailOf(layer.name, Math.floor((axis.left - 10) / 6.2))),
    svg("rect", { x: axis.left - 4, y: (heatRows.indexOf(layer) + 0.5) * rowHeight - 0.5, width: 4, height: 1, fill: "#9aa8b8" })]);
}

function drawShades({ above, below }) {
  const shade = (fill, text) => html("li", {}, html("i", { style: `background: ${fill}` }), text);
  byId("shades").replaceChildren(html("li", {}, "Against the layer's median so far:"),
    ...below.map((limit, i) => shade(BELOW[i], `÷${limit}`)).reverse(), shade(USUAL, "usual"),
    ...above.map((limit, i) => shade(ABOVE[i], `×${limit}`)),
    shade(ZERO, "0"), shade(NOT_FINITE, "NaN, inf"), shade("repeating-linear-gradient(90deg, #b4bdc9 0 1px, #fff 1px 4px)", "no point"));
}
