// Draws one box's parts where Graphviz put them, in the chosen colours.

const MARGIN = 14;

// `controls` gives a part's element the attributes that make it a button.
function drawFigure(figure, colouring, controls) {
  const { parts } = figure;
  const layout = layoutOf(figure);
  if (!layout) return parts.map((part) => (part.element = listedPart(part, colouring, controls(part))));
  const [width, height] = layout.size.map((side) => side + 2 * MARGIN);
  const tip = svg("marker", { id: "tip", viewBox: "0 0 8 6", refX: 8, refY: 3, markerWidth: 8, markerHeight: 6, orient: "auto" },
    svg("path", { d: "M0 0L8 3L0 6z", fill: "#5b6b7f" }));
  const frames = Object.entries(layout.frames).map(([number, [x, y, width, height]]) =>
    svg("rect", { class: `frame ${parts[number].marks.length ? "marked" : ""}`, x, y, width, height, rx: 10, click: controls(parts[number]).click }));
  const arrows = Object.entries(layout.arrows).flatMap(([number, { path, labelAt }]) => {
    const { style, shape } = data.arrows[figure.arrows][number];
    const d = `M${path.slice(0, 2)}C${path.slice(2, -2)}L${path.slice(-2)}`;
    const label = labelAt ? [svg("text", { class: "shape", x: labelAt[0], y: labelAt[1] + 3, "text-anchor": "middle" }, shape)] : [];
    return [svg("path", { class: `arrow ${style}`, d }), ...label];
  });
  const boxes = parts.map((part, number) =>
    (part.element = drawnPart(part, layout.boxes[number], number in layout.frames, colouring, controls(part))));
  return [svg("svg", { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}` }, tip, frames, arrows, boxes)];
}

function classesOf(part) {
  return `part ${part.causes.length ? "cause" : part.marks.length ? "marked" : ""} ${part.status === "not run" ? "idle" : ""}`;
}

function drawnPart(part, [x, y, width, height], isTitle, colouring, controls) {
  const { fill, badge } = paintOf(part, colouring);
  const isBare = isTitle && !badge;
  const outline = { x, y, width, height, rx: part.kind === "parameter" ? 0 : 7 };
  const text = {
    x: isTitle ? x + 5 : x + width / 2,
    "text-anchor": isTitle ? "start" : "middle",
    fill: inkOn(isBare ? "#ffffff" : fill),
  };
  const hasInside = part.inner >= 0 && !isTitle; // a second outline says that there is more
  return svg("g", { class: `${classesOf(part)} ${isTitle ? "title" : ""}`, role: "button", tabindex: 0, ...controls },
    hasInside ? [svg("rect", { ...outline, class: "under", x: x + 3, y: y + 3 })] : [],
    svg("rect", { ...outline, class: "face", fill: isBare ? "transparent" : fill }),
    part.lines.map((line, number) => svg("text", { ...text, y: y + 18 + 13 * number }, line)),
    badge ? [drawnBadge(badge, x + width, y - 8, width)] : []);
}

// It sits on a box's top right corner, clear of the arrows that arrive in the middle.
function drawnBadge(text, corner, top, boxWidth) {
  const width = 6.2 * text.length + 8;
  const right = corner + Math.max(6, width - boxWidth / 2 + 16);
  return svg("g", { class: "badge" },
    svg("rect", { x: right - width, y: top, width, height: 14, rx: 7 }),
    svg("text", { x: right - width / 2, y: top + 11, "text-anchor": "middle" }, text));
}

function listedPart(part, colouring, controls) {
  const { fill, badge } = paintOf(part, colouring);
  const [title, ...details] = part.lines;
  const style = `background: ${fill}; color: ${inkOn(fill)}`;
  return html("button", { class: `${classesOf(part)} ${part.kind} ${part.inner < 0 ? "" : "more"}`, style, ...controls },
    title, details.map((line) => html("small", {}, line)), badge ? html("b", { class: "badge" }, badge) : "");
}
