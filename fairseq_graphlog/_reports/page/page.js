// Moves around the graph: by click and key, from a finding, and by name.

const MOST_MATCHES = 40;
const READABLE = 0.85; // the smallest zoom at which a drawing opens
let current = data.views[0];
let described;
let zoom = 1;

const colouring = () => COLOURINGS[byId("colour").selectedIndex];
const pathOf = (view) => trailTo(view).slice(1).map(({ label }) => label);
const nameOf = (part) => part.module || [...pathOf(part.view), part.lines[0]].join(" › ");
// Each part once. The first view also shows parts that belong to the views below it.
const ownParts = () => data.views.flatMap((view) => partsOf(view).filter((part) => part.isOwn));

function show(view, chosen) {
  current = view;
  const step = (each) => html("button",
    { click: () => leaveFor(each), "aria-current": each === view ? "location" : undefined },
    each.parent < 0 ? data.name : each.label);
  byId("trail").replaceChildren(...trailTo(view).flatMap((each) => [" › ", step(each)]).slice(1));
  byId("remark").textContent = data.layouts[view.layout] ? view.note : data.trouble;
  byId("zoom").hidden = !data.layouts[view.layout];
  paint();
  setZoom(Math.max(zoomToFit(), Math.min(zoomToFit(true), READABLE)));
  byId("canvas").scrollTo((byId("canvas").scrollWidth - byId("canvas").clientWidth) / 2, 0);
  if (chosen) choose(chosen);
  else describe();
}

function paint() {
  const controls = (part) => ({
    "aria-label": part.lines.join(", "),
    click: () => (part.inner >= 0 ? enter(data.views[part.inner]) : choose(part)),
    mousemove: () => describe(part), // not on entering: scrolling moves boxes under the pointer
    focus: () => describe(part),
  });
  drawLegend(colouring());
  byId("canvas").replaceChildren(...drawView(current, colouring(), controls));
}

function enter(view) {
  show(view);
  byId("canvas").focus({ preventScroll: true });
}

function leaveFor(view) {
  const left = trailTo(current).map((each) => data.views.indexOf(each));
  show(view, partsOf(view).find((part) => part.isOwn && left.includes(part.inner)));
}

function choose(part) {
  for (const each of partsOf(current)) each.element.classList.toggle("chosen", each === part);
  const [box, canvas] = [part.element, byId("canvas")].map((each) => each.getBoundingClientRect());
  if (box.top < canvas.top || box.bottom > canvas.bottom || box.left < canvas.left || box.right > canvas.right) {
    byId("canvas").scrollBy(
      box.x + box.width / 2 - canvas.x - canvas.width / 2,
      box.y + box.height / 2 - canvas.y - canvas.height / 2);
  }
  part.element.focus({ preventScroll: true });
  describe(part);
}

function describe(part) {
  if (part && part === described) return;
  described = part;
  if (!part) {
    const hint = "Point at a box for its numbers. Click one with a second outline to go inside. "
      + "By keyboard: Tab moves, Enter opens, Escape goes back.";
    byId("card").replaceChildren(html("p", { class: "hint" }, hint));
    return;
  }
  const numbers = data.metrics.map(({ name, title, unit }) => [title, written(part.numbers[name], unit)]);
  const facts = [["Status", part.status], ...part.card, ...numbers].filter(([, text]) => text);
  const warnings = data.findings.filter(({ number }) => part.causes.includes(number));
  byId("card").replaceChildren(
    html("h3", {}, part.lines[0].includes("×") || !part.module ? part.lines[0] : part.module),
    html("dl", {}, facts.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)])),
    ...warnings.map(({ message }) => html("p", { class: "blame" }, message)));
}

function zoomToFit(widthOnly) {
  const [width, height] = (data.layouts[current.layout]?.size ?? [1, 1]).map((side) => side + 2 * MARGIN + 4);
  const { clientWidth, clientHeight } = byId("canvas");
  return Math.min(1.15, widthOnly ? Math.max(clientWidth / width, 0.6) : Math.min(clientWidth / width, clientHeight / height));
}

function setZoom(value) {
  zoom = Math.min(Math.max(value, 0.02), 3);
  const drawing = byId("canvas").querySelector("svg");
  if (!drawing) return;
  const { width, height } = drawing.viewBox.baseVal;
  filled(drawing, { width: width * zoom, height: height * zoom });
}

function goTo(part) {
  show(part?.view ?? data.views[0], part);
  byId("graph").scrollIntoView();
}

// A module with no box of its own shows as its first child, or else as its parent.
function revealModule(name) {
  const parts = ownParts();
  const found = parts.find(({ module }) => module === name) ?? parts.find(({ module }) => module.startsWith(`${name}.`));
  if (found && name !== data.top) goTo(found);
  else if (name.length > data.top.length) revealModule(name.split(".").slice(0, -1).join("."));
  else goTo();
}

function revealFinding({ number, module, op, source }) {
  const blamed = ownParts().filter((part) => part.inner < 0 && part.causes.includes(number));
  const rating = (part) => 2 * part.card.some(([, text]) => text === source) + (part.lines[0] === op)
    + nameOf(part).replaceAll(" › ", ".").startsWith(module);
  if (blamed.length) goTo(blamed.reduce((best, part) => (rating(part) > rating(best) ? part : best)));
  else revealModule(module);
}

function listFindings() {
  const item = (finding) => html("li", { class: finding.isWarning ? "warning" : "info" },
    html("button", { click: () => revealFinding(finding) }, html("b", {}, finding.kind), html("span", {}, finding.message)),
    finding.affected.length
      ? html("details", {}, html("summary", {}, `Parameters affected: ${finding.affected.length}`), finding.affected.join(", "))
      : "");
  const gap = (text) => html("li", { class: "info" }, html("b", {}, "not checked"), html("span", {}, text));
  const items = [...data.findings.map(item), ...data.gaps.map(gap)];
  byId("findings").append(...(items.length ? items : [html("li", {}, "No findings.")]));
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const classOf = (part) => part.card.find(([name]) => name === "Class")?.[1] ?? "";
  const has = (text) => words.every((word) => text.toLowerCase().includes(word));
  const found = words.length ? ownParts().filter((part) => has(`${nameOf(part)} ${classOf(part)}`)) : [];
  const rank = (part) => (nameOf(part).toLowerCase().endsWith(words.at(-1)) ? 0 : 2) + !part.module;
  found.sort((a, b) => rank(a) - rank(b));
  const pick = (part) => () => {
    byId("matches").hidden = true;
    goTo(part);
  };
  const items = found.slice(0, MOST_MATCHES).map((part) =>
    html("button", { click: pick(part) }, nameOf(part), " ", html("small", {}, classOf(part))));
  const rest = found.length - items.length;
  if (rest || !found.length) items.push(html("p", { class: "hint" }, rest ? `and ${rest} more` : "Nothing has this name."));
  byId("matches").replaceChildren(...items.map((each) => html("li", {}, each)));
  byId("matches").hidden = !words.length;
}

function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { ArrowDown: 1, ArrowUp: -1 }[key];
  const choices = [byId("search"), ...byId("matches").querySelectorAll("button")];
  if (byId("finder").contains(target)) {
    if (step) choices[choices.indexOf(target) + step]?.focus();
    else if (key === "Enter" && target === choices[0]) choices[1]?.click();
    else if (key === "Escape") {
      choices[0].focus();
      byId("matches").hidden = true;
    } else return;
  } else if (key === "/") byId("search").select();
  else if ((key === "Escape" || key === "Backspace") && current.parent >= 0) leaveFor(data.views[current.parent]);
  else if ((key === "Enter" || key === " ") && target.matches("g.part")) target.dispatchEvent(new Event("click"));
  else return;
  event.preventDefault();
}

document.title = byId("name").textContent = [data.name, data.title].filter(Boolean).join(" · ");
byId("totals").textContent = (data.top ? "The whole model has " : "") + data.notes[0];
byId("notes").append(...[...data.notes.slice(1), "A folded row adds its layers up; of sizes it gives the largest."]
  .map((note) => html("li", {}, note)));
for (const each of COLOURINGS) {
  const isMeasured = !each.scale || metricsOf(each).length;
  byId("colour").append(html("option", { disabled: isMeasured ? undefined : "" }, each.title + (isMeasured ? "" : " (not measured)")));
}
filled(byId("colour"), { change: () => { paint(); setZoom(zoom); } });
filled(byId("search"), { input: search, focus: search });
filled(byId("smaller"), { click: () => setZoom(zoom / 1.25) });
filled(byId("larger"), { click: () => setZoom(zoom * 1.25) });
filled(byId("fit"), { click: () => setZoom(zoomToFit()) });
document.addEventListener("keydown", onKey);
document.addEventListener("click", ({ target }) => (byId("matches").hidden ||= !byId("finder").contains(target)));
window.addEventListener("resize", () => drawChart(revealModule));
listFindings();
setUpTable(revealModule);
show(current);
drawChart(revealModule);
