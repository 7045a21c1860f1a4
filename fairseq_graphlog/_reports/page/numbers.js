// The chart and the table. `reveal` shows a module in the graph.

const CURVES = [
  ["output_rms", "Output RMS", "#1d5fd1"],
  ["gradient_rms", "Gradient RMS", "#c2560f"],
  ["update_ratio", "Update ratio", "#1b7f5c"],
  ["difference", "Difference from the reference", "#a3267c"],
];

function drawChart(reveal) {
  const steps = data.byDepth.map((number) => data.rows[number]);
  const curves = CURVES.filter(([name]) => steps.some((step) => step.numbers[name] != null));
  const isComparison = curves.some(([name]) => name === "difference");
  if (isComparison) byId("chart-title").textContent = "Differences by depth";
  const lesson = isComparison
    ? "A jump shows where the two models part. A layer has no point if nothing in the reference corresponds to it."
    : "A line that keeps falling or rising shows values that vanish or explode.";
  const hint = curves.length
    ? `The layers in the order in which they ran, on a log scale. ${lesson}`
    : "This graph has no sizes of outputs or gradients. They are measured in a recorded training step.";
  const width = byId("chart").clientWidth;
  const plots = curves.map((curve) => plot(steps, curve, width, reveal));
  byId("chart").replaceChildren(...plots, html("p", { class: "hint" }, hint));
}

function plot(steps, [name, heading, colour], width, reveal) {
  const [left, right, top, bottom, height] = [62, width - 24, 46, 170, 206];
  const points = steps.map((step, place) => ({ step, place, value: step.numbers[name] }))
    .filter(({ value }) => value !== null);
  const isOnScale = ({ value }) => value > 0 && value < Infinity;
  const isAlarming = (point) => !isOnScale(point) && (point.value !== 0 || name !== "difference");
  const powers = points.filter(isOnScale).map(({ value }) => Math.log10(value));
  // At least three decades, so that a healthy model's ripples don't look like a slope.
  const middle = powers.length ? (Math.min(...powers) + Math.max(...powers)) / 2 : 0;
  const low = Math.floor(Math.min(middle - 1, ...powers));
  const high = Math.ceil(Math.max(middle + 1, low + 3, ...powers));
  const x = (place) => left + ((right - left) * (place + 0.5)) / steps.length;
  const level = (power) => bottom - ((bottom - top) * (power - low)) / (high - low);
  const y = (point) => (isOnScale(point) ? level(Math.log10(point.value)) : point.value === 0 ? bottom + 12 : top - 12);
  const tick = (at, text) => [
    svg("line", { class: "rule", x1: left, x2: right, y1: at, y2: at }),
    svg("text", { x: left - 6, y: at + 3, "text-anchor": "end" }, text),
  ];
  const ticks = [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 6)) {
    ticks.push(...tick(level(power), written(+`1e${power}`, "magnitude")));
  }
  if (points.some(({ value }) => value === 0)) ticks.push(...tick(bottom + 12, "0"));
  if (points.some(({ value }) => !Number.isFinite(value))) ticks.push(...tick(top - 12, "NaN, inf"));
  const slots = Math.min(Math.max(Math.floor((right - left) / 170), 1), steps.length);
  const names = Array.from({ length: slots }, (_, slot) => {
    const place = Math.floor(((slot + 0.5) * steps.length) / slots);
    const { label } = steps[place];
    return svg("text", { x: x(place), y: height - 8, "text-anchor": "middle" }, tailOf(label, 26));
  });
  // The line breaks where a layer has no number on the scale.
  const line = points.filter(isOnScale)
    .map((point, i, all) => `${all[i - 1]?.place === point.place - 1 ? "L" : "M"}${x(point.place)} ${y(point)}`).join("");
  const dots = points.map((point) => svg("circle",
    { cx: x(point.place), cy: y(point), r: 3.5, fill: isAlarming(point) ? data.colours.cause : colour, click: () => reveal(point.step.module) },
    svg("title", {}, `${point.step.label}: ${written(point.value, "magnitude")}`)));
  return svg("svg", { width, height, role: "img", "aria-label": `${heading} by depth; the table has the numbers` },
    svg("text", { class: "heading", x: 12, y: 22 }, heading), ticks, names,
    svg("path", { class: "curve", d: line, stroke: colour }), dots);
}

function tableColumns(reveal, choose) {
  const { rows } = data;
  const breakable = (name) => name.split(/(?<=\.)|(?<=[a-z])(?=[A-Z])/).flatMap((piece) => [piece, html("wbr")]);
  const text = (name, title, value) => ({ name, title, value, cell: (row) => breakable(value(row)), style: "text" });
  const number = (name, title, unit, value) =>
    ({ name, title, value, cell: (row) => written(value(row), unit), style: "number" });
  const link = (row) => html("button", { click: ({ currentTarget }) => choose(row, currentTarget), "aria-expanded": row.members.length ? false : undefined },
    breakable(row.label || WHOLE),
    row.members.length ? html("b", {}, ` × ${row.members.length}`) : "");
  const status = (row) => [row.status, row.ties && `tied to ${row.ties}`].filter(Boolean).join(", ");
  const warningsOf = (row) => data.findings.filter(({ number }) => row.marks.includes(number));
  const chips = (row) => warningsOf(row).map(({ number, kind, when, message }) => {
    const isOwn = row.ownMarks.includes(number);
    const { module } = rows.find((each) => each.ownMarks.includes(number) && (!row.module || `${each.module}.`.startsWith(`${row.module}.`)));
    return html("button", { class: `chip ${isOwn ? "" : "inside"}`, title: [when, message].filter(Boolean).join(": "), click: () => reveal(module) },
      isOwn ? kind : `${kind} inside`);
  });
  const columnsOf = (metric) => {
    const value = (row) => row.numbers[metric.name];
    const share = (row) => (value(row) === null ? null : shareOf(value(row), metric));
    const title = `Share of ${metric.name === "time" ? "time" : "kept"}`;
    const shares = hasShare(metric) ? [number(`${metric.name}_share`, title, "share", share)] : [];
    return [number(metric.name, metric.title, metric.unit, value), ...shares];
  };
  const isFilled = ({ name }) => rows.some((row) => row.numbers[name] !== null);
  return [
    { ...text("name", "Module", (row) => row.label), cell: link },
    ...(rows[0].marks.length ? [{ ...text("warnings", "Warnings", (row) => warningsOf(row).map(({ kind }) => kind).join()), cell: chips, style: "text warnings" }] : []),
    text("class", "Class", (row) => row.type),
    ...(rows.some(status) ? [{ ...text("status", "Status", status), fill: (row) => data.colours[row.status] }] : []),
    { ...text("shape", "Output shape", (row) => row.shape), style: "" },
    number("parameters", "Parameters", "count", (row) => row.parameters),
    ...METRICS.filter(isFilled).flatMap(columnsOf),
  ];
}

// Returns the function that draws the rows. `sort` is a column's name, with a "-" before it for the reverse order.
// A click on a heading sorts by it, a second turns the order round, and a third undoes it.
function setUpTable(reveal, sortBy) {
  const body = html("tbody");
  let applied, inOrder;
  // No one box has a folded row's numbers, so it opens the rows of its layers.
  const choose = ({ module, members }, button) => {
    if (!members.length) return reveal(module);
    const [line, wasOpen] = [button.closest("tr"), button.getAttribute("aria-expanded") === "true"];
    button.setAttribute("aria-expanded", !wasOpen);
    if (wasOpen) members.forEach(() => line.nextSibling.remove());
    else line.after(...inOrder(members.map((number) => data.rows[number])).map((row) => lineOf(row, "member")));
  };
  const columns = tableColumns(reveal, choose);
  const next = ({ name }) => (applied === name ? `-${name}` : applied === `-${name}` ? "" : name);
  const headings = columns.map((column) => html("th", { scope: "col", class: column.style },
    html("button", { click: () => sortBy(next(column)) }, column.title)));
  byId("table").append(html("thead", {}, html("tr", {}, headings)), body);
  const cell = (column, row) => html("td",
    { class: column.style, style: column.fill?.(row) && `background: ${column.fill(row)}` }, column.cell(row));
  const lineOf = (row, style) => html("tr", { class: style }, columns.map((column) => cell(column, row)));
  return (isFolded, sort) => {
    applied = sort;
    const sorted = columns.find(({ name }) => name === sort.replace(/^-/, ""));
    const sign = sort.startsWith("-") ? -1 : 1;
    const isNumber = sorted?.style === "number";
    const compare = (first, second) => {
      const [a, b] = [first, second].map(sorted.value).map((value) => (Number.isNaN(value) ? Infinity : value));
      const [aIsEmpty, bIsEmpty] = [a, b].map((value) => value === null || value === "");
      if (aIsEmpty || bIsEmpty) return aIsEmpty - bIsEmpty;
      return sign * (isNumber ? (a < b) - (a > b) : a.localeCompare(b, "en", { numeric: true }));
    };
    inOrder = (rows) => (sorted ? [...rows].sort(compare) : rows);
    body.replaceChildren();
    for (const row of inOrder(isFolded ? data.foldedRows : data.rows)) body.append(lineOf(row));
    const order = (sign > 0) === isNumber ? "descending" : "ascending";
    columns.forEach((column, i) => headings[i].setAttribute("aria-sort", column === sorted ? order : "none"));
  };
}
