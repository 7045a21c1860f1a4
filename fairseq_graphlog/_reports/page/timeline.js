// The run's panel: the timeline and the heat map on one axis of steps, and the chosen layer's curves.

const [INFO_Y, WARNING_Y, LOSS_TOP, LOSS_HEIGHT, HEAT_ROOM] = [7, 17, 32, 60, 200]; // in pixels
const lossPoints = data.run.loss.map((point) => point.map(Number));
const datedFindings = data.findings.filter(({ step }) => step !== null);
const knownSteps = [...lossPoints.map(([step]) => step), ...data.run.steps, ...[...datedFindings, ...data.run.recorded].map(({ step }) => step)];
const WHOLE_RUN = [Math.min, Math.max].map((pick) => knownSteps.reduce((a, b) => pick(a, b), knownSteps[0] ?? 0));
const OFFERED = MEASURES.filter(({ name }) => data.run.curves[name].some((values) => values.some((value) => value !== null)));
let panel = {}; // what is drawn
let cursor = { row: 0, column: 0 };

function stepsInSight() {
  const [first, last] = state.steps.split("-").map((text) => parseInt(text, 10));
  return first < last && last >= WHOLE_RUN[0] && first <= WHOLE_RUN[1] ? [Math.max(first, WHOLE_RUN[0]), Math.min(last, WHOLE_RUN[1])] : WHOLE_RUN;
}

function zoomTo(from, to) {
  const [first, last] = [Math.max(Math.floor(from), WHOLE_RUN[0]), Math.min(Math.ceil(to), WHOLE_RUN[1])];
  if (first < last) change({ steps: first === WHOLE_RUN[0] && last === WHOLE_RUN[1] ? "" : `${first}-${last}` });
}

function revealStep(step) {
  byId("run").open = true;
  change({ at: `${step}`, steps: panel.axis?.has(step) ? state.steps : "" });
  byId("timeline").scrollIntoView({ block: "nearest" });
  datedFindings.find((each) => each.step === step).pin.focus({ preventScroll: true });
}

// Returns the layer with curves that is this module or weight, or else the nearest around it.
const layerAround = (name) => (name ? layers.find((layer) => layer.name === name) ?? layerAround(parentOf(name)) : undefined);

function chosenName() {
  const part = chosenPart();
  const weight = part?.weights.find((name) => layerAround(name)?.name === name);
  return (state.layer !== WHOLE && state.layer) || part?.module || weight || trailTo(part?.view ?? state.view).findLast(({ module }) => module)?.module;
}

function chooseLayer({ name }) {
  go({ layer: name, ...placeOfModule(name), remark: "" });
  byId("heat").focus({ preventScroll: true });
}

function showRun() {
  const width = byId("history").clientWidth;
  if (!byId("run").open || !width) return;
  const measure = OFFERED.find(({ name }) => name === state.heat) ?? OFFERED[0] ?? MEASURES[0];
  const longest = Math.max(...heatRows.map(({ name }) => name.length), 0);
  const axis = stepAxis(stepsInSight(), Math.round(Math.min(Math.max(6.2 * longest + 18, 130), Math.max(0.3 * width, 130))), width - 16);
  const rowHeight = Math.min(Math.max(Math.floor(Math.max(HEAT_ROOM, 0.24 * innerHeight) / heatRows.length), 3), 22);
  const key = [measure.name, axis.first, axis.last, width, rowHeight].join();
  if (key !== panel.key) {
    const rises = MEASURES.map((each) => firstToRise(each, axis)).filter(Boolean).sort((a, b) => a.step - b.step);
    const first = rises.find((each) => each.measure === measure);
    const earlier = rises.find(({ step }) => step < (first?.step ?? Infinity)); // in another measure
    panel = { key, axis, measure, rowHeight, first, earlier, sheet: paintHeat(measure, axis, rowHeight) };
  }
  const at = state.at ? +state.at : null;
  const named = data.findings.filter(({ isWarning }) => isWarning).map(({ module }) => layerAround(module));
  const name = chosenName() || (named[0] ?? panel.first?.layer ?? heatRows[0])?.name;
  drawTimeline(width, at);
  drawHeat(width, layerAround(name), named);
  drawCurves(name, at);
  drawShades(measure);
  for (const each of OFFERED) each.button.setAttribute("aria-pressed", each === measure);
  for (const { element, step } of datedFindings) element.classList.toggle("current", step === at);
  byId("whole").hidden = axis.first === WHOLE_RUN[0] && axis.last === WHOLE_RUN[1];
}

function drawTimeline(width, at) {
  const { axis } = panel;
  const bottom = LOSS_TOP + (lossPoints.length ? LOSS_HEIGHT : 0);
  const label = (y, text, more) => svg("text", { x: 12, y, ...more }, text);
  const lines = { highest: lossPoints.map(([step, , most]) => [step, most]), mean: lossPoints };
  const names = lossPoints.length ? [
    label(LOSS_TOP + 12, "Loss", { class: "heading" }), label(LOSS_TOP + 26, "mean", { style: "fill: var(--ink)" }),
    label(LOSS_TOP + 39, "highest", { style: "fill: #b8601a" })] : [];
  const recorded = data.run.recorded.filter(({ step }) => axis.has(step)).sort((a, b) => a.isDrawn - b.isDrawn).map(({ step, when, tag, isDrawn }) => {
    const [x, y] = [axis.x(step), bottom + 11];
    return svg("g", { class: isDrawn ? "drawn" : "recorded", "aria-label": isDrawn ? `${when} is drawn below` : `${when} was recorded${tag && `: export it with --tag ${tag}`}` },
      svg("rect", { x: x - 3.5, y: y - 3.5, width: 7, height: 7, fill: isDrawn ? "var(--accent)" : "#fff", stroke: isDrawn ? "var(--accent)" : "var(--soft)" }));
  });
  byId("timeline").replaceChildren(svg("svg", { width, height: bottom + 32 },
    label(WARNING_Y, "Findings"), names, label(bottom + 15, ["Recorded, ", svg("tspan", { fill: "var(--accent)" }, "drawn")]), label(bottom + 28, "Step (drag to zoom)"),
    drawLines(lines, axis, LOSS_TOP, bottom), drawMoments(axis, WARNING_Y + 5, bottom + 6, at), recorded, stepTicks(axis, bottom + 28), drawPins(axis, true), drawPins(axis, false)));
}

// Findings that would cover each other stand side by side, in their order.
function drawPins(axis, isWarning) {
  const findings = datedFindings.filter((each) => each.isWarning === isWarning && axis.has(each.step));
  const room = Math.min(10, (axis.right - axis.left) / findings.length);
  const y = isWarning ? WARNING_Y : INFO_Y;
  let last = -Infinity;
  return findings.map((finding, i) => {
    const { kind, when, step } = finding;
    const x = (last = Math.min(Math.max(axis.x(step), last + room), axis.right - room * (findings.length - 1 - i)));
    const click = () => {
      const place = placeOfFinding(finding);
      if (place) go({ ...place, at: `${step}` });
      else change({ at: `${step}` });
      byId("findings").scrollBy(0, finding.element.getBoundingClientRect().top - byId("findings").getBoundingClientRect().top);
      finding.pin.focus({ preventScroll: true });
    };
    const text = `${isWarning ? "Warning" : "Info"}: ${kind} at ${when}`;
    return (finding.pin = svg("g", { class: `pin ${isWarning ? "warning" : "info"}`, role: "button", tabindex: 0, "aria-label": text, click, focus: () => tell(text, x, y) },
      isWarning ? svg("path", { d: `M${x - 6} ${y - 5}h12l-6 11z`, fill: "var(--cause)" }) : svg("circle", { cx: x, cy: y, r: 4, fill: "#8d9bb0" })));
  });
}

function drawHeat(width, chosen, named) {
  const { axis, measure, rowHeight, sheet, first, earlier } = panel;
  if (!heatRows.length) return byId("heat").replaceChildren(html("p", { class: "hint" }, "This run has no curves of its layers."));
  const height = rowHeight * heatRows.length;
  const inside = heatRows.filter((layer) => (chosen?.isRow ? layer === chosen : layer.name.startsWith(`${chosen?.name}.`)));
  const outline = { x: axis.left - 0.5, y: heatRows.indexOf(inside[0]) * rowHeight - 0.5, width: axis.right - axis.left + 1, height: inside.length * rowHeight + 1 };
  const classOf = (layer) => (named.includes(layer) ? "marked" : layer === chosen ? "chosen" : "");
  const limit = `${measure.above[1]} times the usual level`;
  const who = ({ layer, count, step, ratio }) =>
    `${layer.name}${count > 1 ? `, ${ratio ? "the highest" : "one"} of ${count}` : ""}, at step ${stepText(step)}.`;
  const hasSample = heatRows.some((layer) => cellsOf(layer, measure).some((cell) => cell && axis.has(cell.step)));
  const calm = hasSample ? `No sample reaches ${limit}.` : `${measure.title} has no sample in these steps.`;
  const lesson = [
    first ? `First to ${first.ratio ? `reach ${limit}` : "be NaN or inf"}: ${who(first)}` : calm,
    earlier ? `${earlier.measure.title} ${first ? "rises earlier" : "rises"}: ${who(earlier)}` : "",
  ].join(" ");
  byId("heat").replaceChildren(sheet,
    svg("svg", { width, height: height + 7, overflow: "visible" }, rowNames(axis, rowHeight, [chosen, ...named, first?.layer], classOf),
      inside.length ? svg("rect", { class: "chosen", ...outline }) : [],
      first ? svg("circle", { class: "first", cx: axis.x(first.step), cy: (heatRows.indexOf(first.layer) + 0.5) * rowHeight, r: 8 }) : [],
      svg("path", { class: "samples", d: data.run.steps.filter(axis.has).map((step) => `M${Math.floor(axis.x(step)) + 0.5} ${height + 2}v3`).join("") }),
      svg("rect", { class: "cursor" })),
    html("p", { class: "hint" }, lesson));
}

function drawCurves(name, at) {
  const layer = layerAround(name);
  const hint = (text) => html("p", { class: "hint" }, text);
  if (!layer) {
    return byId("curves").replaceChildren(hint(`${name ?? "The model"} has no curves. Choose a layer in the heat map.`));
  }
  const heading = html("div", {}, html("h3", {}, layer.name), layer.name === name ? "" : hint(`The nearest layer with curves around ${name}`));
  byId("curves").replaceChildren(heading);
  const width = byId("curves").clientWidth;
  const axis = stepAxis(stepsInSight(), 52, width - 20);
  const height = Math.floor((byId("curves").clientHeight - heading.offsetHeight - 22) / 3);
  const plots = MEASURES.flatMap((measure, i) => {
    const points = cellsOf(layer, measure).filter(Boolean).map(({ step, value }) => [step, value]);
    const [top, bottom] = [i * height + 24, (i + 1) * height - 7];
    const [step, value] = points.findLast(([each]) => axis.has(each) && each <= (at ?? Infinity)) ?? [];
    const isZero = ([each, value]) => axis.has(each) && value === 0;
    return svg("g", { class: measure.name }, svg("text", { class: "heading", x: 12, y: top - 10 }, measure.title),
      svg("text", { class: "value", x: width - 8, y: top - 10, "text-anchor": "end" }, step === undefined ? (points.length ? "" : "not measured") : `${exact(value)} at ${stepText(step)}`),
      drawLines({ mean: points }, axis, top, bottom, points.some(isZero) ? isSize : Number.isFinite), drawMoments(axis, top, bottom, at));
  });
  byId("curves").append(svg("svg", { width, height: 3 * height + 14, role: "img", "aria-label": `The curves of ${layer.name}` }, plots, stepTicks(axis, 3 * height + 9)));
}

// Shows a text beside a point of the panel, or hides it.
function tell(text, x, y) {
  const readout = byId("readout");
  readout.hidden = !text;
  readout.textContent = text ?? "";
  byId("heat").querySelector(".cursor")?.removeAttribute("width");
  if (!text) return;
  const left = Math.max(Math.min(x + 12, byId("history").clientWidth - readout.offsetWidth), 0);
  readout.style.cssText = `left: ${left}px; top: ${y + 16}px`;
}

function pointAt(row, column) {
  const { axis, measure, rowHeight } = panel;
  const [layer, span] = [heatRows[row], column in data.run.steps && cellSpan(column, axis)];
  if (!layer || !span) return tell();
  cursor = { row, column };
  const line = (each) => {
    const cell = cellsOf(layer, each)[column];
    const ratio = cell?.ratio ? ` (${written(+cell.ratio.toPrecision(2), "magnitude")} × usual)` : "";
    return `${each.title} ${cell ? exact(cell.value) + ratio : "has no point"}`;
  };
  const lines = [measure, ...MEASURES.filter((each) => each !== measure)].map(line);
  tell([`${layer.name} at step ${stepText(data.run.steps[column])}`, ...lines].join("\n"), span[0], byId("heat").offsetTop + (row + 0.5) * rowHeight);
  filled(byId("heat").querySelector(".cursor"), { x: span[0] - 0.5, y: row * rowHeight - 0.5, width: span[1] + 1, height: rowHeight + 1 });
}

// Of the samples under the pointer, it takes the one whose colour shows.
function onPointer({ clientX, clientY, target }) {
  const frame = byId("history").getBoundingClientRect();
  const [x, y] = [clientX - frame.x, clientY - frame.y];
  const { axis, measure, rowHeight } = panel;
  const label = target.closest("g[aria-label]")?.getAttribute("aria-label");
  if (label) return tell(label, x, y);
  if (y < byId("heat").offsetTop) {
    const near = lossPoints.filter(([step]) => axis.has(step) && Math.abs(axis.x(step) - x) <= 2).sort((a, b) => b[2] - a[2]);
    const point = near[0] ?? lossPoints.find(([step]) => step >= axis.stepAt(x));
    const text = point && x >= axis.left && `Loss at step ${stepText(point[0])}: ${exact(point[1])}`;
    return tell(text && text + (point[2] > point[1] ? `\nThe mean since the last point. The highest was ${exact(point[2])}` : ""), x, y);
  }
  const row = Math.floor((y - byId("heat").offsetTop) / rowHeight);
  if (!heatRows[row]) return tell();
  const cells = cellsOf(heatRows[row], measure);
  const rank = (column) => PAINT_ORDER.indexOf(cells[column]?.fill);
  const under = [...cells.keys()].filter((column) => {
    const span = cellSpan(column, axis);
    return span && x >= span[0] && x < span[0] + span[1];
  });
  cursor.row = row;
  if (under.length) pointAt(row, under.reduce((best, column) => (rank(column) >= rank(best) ? column : best)));
  else tell(heatRows[row].name, x, y);
}

function onRunKey(event) {
  const { key, target } = event;
  const { steps } = data.run;
  const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Home: [0, -Infinity], End: [0, Infinity] }[key];
  const factor = { "+": 0.25, "=": 0.25, "-": 4 }[key];
  const isEnter = key === "Enter" || key === " ";
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (isEnter && target.matches(".pin")) target.dispatchEvent(new Event("click"));
  else if (target !== byId("heat") || !heatRows.length || !(move || factor || isEnter)) return;
  else {
    const step = steps[cursor.column];
    if (isEnter) chooseLayer(heatRows[cursor.row]);
    const reach = Math.max((factor * (panel.axis.last - panel.axis.first)) / 2, 2);
    if (factor) zoomTo(step - reach, step + reach);
    const [down, right] = move ?? [0, 0];
    const within = (value, low, high) => Math.min(Math.max(value, low), high);
    pointAt(within(cursor.row + down, 0, heatRows.length - 1), within(cursor.column + right * (event.shiftKey ? 10 : 1),
      steps.findIndex(panel.axis.has), steps.findLastIndex(panel.axis.has)));
  }
  event.preventDefault();
}

// A drag zooms to the steps that it crossed, and a click in the heat map chooses a layer.
function onPress(down) {
  if (down.button) return;
  const frame = byId("history").getBoundingClientRect();
  const brush = html("div", { id: "brush" });
  const ends = ({ clientX }) => [down.clientX, clientX].map((x) => x - frame.x).sort((a, b) => a - b);
  const drag = (event) => {
    const [left, right] = ends(event);
    if (right - left > 6) byId("history").append(filled(brush, { style: `left: ${left}px; width: ${right - left}px` }));
  };
  document.addEventListener("mousemove", drag);
  document.addEventListener("mouseup", (up) => {
    document.removeEventListener("mousemove", drag);
    const layer = heatRows[Math.floor((down.clientY - frame.y - byId("heat").offsetTop) / panel.rowHeight)];
    if (brush.isConnected) zoomTo(...ends(up).map(panel.axis.stepAt));
    else if (layer) chooseLayer(layer);
    brush.remove();
  }, { once: true });
}

function setUpRun() {
  const drawn = data.run.recorded.find(({ isDrawn }) => isDrawn);
  byId("screen").classList.add("run");
  byId("run").hidden = false;
  if (drawn) {
    byId("drawn").textContent = `Drawn: ${drawn.when}`;
    for (const id of ["chart-title", "table-title"]) byId(id).append(html("small", {}, ` in ${drawn.when}`));
  }
  byId("story").append(...withCode(data.run.story));
  byId("measure").append(...OFFERED.map((each) => (each.button = html("button", { click: () => change({ heat: each.name }) }, each.title))));
  byId("plots").classList.toggle("bare", !layers.length);
  filled(byId("whole"), { click: () => { change({ steps: "" }); byId("heat").focus({ preventScroll: true }); } });
  filled(byId("run"), { toggle: showRun });
  window.addEventListener("resize", showRun);
  filled(byId("history"), { mousemove: onPointer, mousedown: onPress, keydown: onRunKey, mouseleave: () => tell(), focusout: () => tell() });
}
