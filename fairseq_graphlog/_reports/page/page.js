// The page's state, which its address holds: `#encoder.layers.0?box=...&colour=time`.
// Each change goes through `show`, which also sets the controls.

const FIRST_COLOURING = COLOURINGS.find(({ name }) => name === "difference") ?? COLOURINGS[0];
const PLACE = { box: "", detail: "", layer: "", at: "" }; // Back and Forward change only these, and the view
const CONTROLS = { colour: FIRST_COLOURING.name, fold: "yes", sort: "", heat: "gradient_rms", steps: "" };
const DEFAULTS = { ...PLACE, ...CONTROLS };
let state = {};
let shown = {}; // the figure and the colouring that are drawn

const chosenPart = () => shown.figure.parts.find(({ id }) => id === state.box);
const colouringOf = ({ colour }) => COLOURINGS.find(({ name }) => name === colour) ?? FIRST_COLOURING;

function addressOf({ view, ...rest }) {
  const options = Object.keys(DEFAULTS).filter((key) => rest[key] !== DEFAULTS[key]).map((key) => [key, rest[key]]);
  const path = encodeURIComponent(view.address).replaceAll("%2F", "/");
  return `#${path}${options.length ? `?${new URLSearchParams(options)}` : ""}`;
}

function stateAt(address) {
  const [path, query = ""] = address.slice(1).split("?");
  const options = new URLSearchParams(`path=${path}&${query}`);
  const name = options.get("path");
  return {
    ...Object.fromEntries(Object.entries(DEFAULTS).map(([key, usual]) => [key, options.get(key) ?? usual])),
    ...(viewAt.has(name) ? { view: viewAt.get(name) } : placeOfModule(name)),
  };
}

// `steps` counts this page's earlier entries in the browser's history.
function remember(method, entry) {
  const { figures } = state.view;
  // A window of another size would choose another level, which may lack the box.
  const detail = state.box && figures.length > 1 ? `${figures.indexOf(shown.figure) + 1}` : state.detail;
  try {
    history[method]({ steps: history.state?.steps ?? 0, ...entry }, "", location.href.split("#")[0] + addressOf({ ...state, detail }));
  } catch {
    // A sandboxed frame may have no history. The page works without.
  }
}

function change(changes) {
  show({ ...state, ...changes });
  remember("replaceState");
}

function go(place) {
  const next = { ...state, box: "", remark: "", layer: "", ...place };
  const isNew = addressOf(next) !== addressOf(state);
  remember("replaceState", { camera: savedCamera() });
  show(next);
  if (isNew) remember("pushState", { steps: (history.state?.steps ?? 0) + 1 });
  focusOnChosen();
}

function jump(place) {
  go(place);
  byId("graph").scrollIntoView({ block: "nearest" });
}

function focusOnChosen() {
  const part = chosenPart();
  if (part) bringIntoSight(part.element);
  (part?.element ?? canvas).focus({ preventScroll: true });
  describeChosen();
}

// The place in an outer view from which the current one opens.
function placeIn(view) {
  const inner = trailTo(state.view).map((each) => data.views.indexOf(each));
  return { view, box: view.figures[0].parts.find((part) => part.isOwn && inner.includes(part.inner))?.id ?? "" };
}

function goBack() {
  if (history.state?.steps && window === window.top) return history.back(); // a notebook's frames share theirs
  if (state.view === firstView) return;
  change({ ...placeIn(data.views[state.view.parent]), remark: "" }); // it was opened by a link
  focusOnChosen();
}

// Unless a level of detail was chosen, take the highest that can be read whole.
function figureOf({ view: { figures }, detail }) {
  const isWhole = (figure) => layoutOf(figure) && zoomToFit(figure) >= READABLE;
  return figures[detail - 1] ?? (figures.includes(shown.figure) && !state.detail ? shown.figure : figures.findLast(isWhole)) ?? figures[0];
}

function show(next, camera) {
  const [last, { view }, colouring] = [state, next, colouringOf(next)];
  showTrail(view); // first, since the bar's height decides what fits below it
  byId("remark").textContent = next.remark ?? "";
  const figure = figureOf(next);
  state = next;
  const isDrawn = Boolean(layoutOf(figure));
  byId("remark").textContent = [state.remark, isDrawn ? figure.note : data.trouble].filter(Boolean).join(" ");
  byId("zoom").hidden = !isDrawn;
  byId("colour").value = colouring.name;
  byId("fold").checked = state.fold === "yes";
  LEVELS.forEach((button, i) => button.setAttribute("aria-pressed", firstView.figures[i] === figure));
  if (figure !== shown.figure || colouring !== shown.colouring) {
    if (figure === shown.figure) camera ??= savedCamera();
    shown = { figure, colouring };
    canvas.replaceChildren(...drawFigure(figure, colouring, controlsOf));
    drawLegend(colouring, isDrawn);
    drawMap(figure);
    if (!camera) aimAt(figure, view === firstView && !state.box ? LEGIBLE : READABLE);
    describeChosen();
  }
  if (camera) restoreCamera(camera);
  for (const part of figure.parts) part.element.classList.toggle("chosen", part.id === state.box);
  if (state.fold !== last.fold || state.sort !== last.sort) drawTable(state.fold === "yes", state.sort);
  if (data.run) showRun();
}

function showTrail(view) {
  const step = (each) => html("button",
    { click: () => go(placeIn(each)), "aria-current": each === view ? "location" : undefined },
    each === firstView ? data.name : each.label);
  byId("trail").replaceChildren(...trailTo(view).flatMap((each) => [" › ", step(each)]).slice(1));
  document.title = [view.address, byId("name").textContent].filter(Boolean).join(" · ");
  byId("detail").hidden = view.figures.length < 2 || !view.figures.every(layoutOf);
}

const LEVELS = (firstView.figures.length > 2 ? ["Low", "Medium", "High"] : ["Low", "High"]).map((name, i) =>
  html("button", { click: () => { change({ detail: `${i + 1}` }); focusOnChosen(); } }, name));

function controlsOf(part) {
  return {
    "aria-label": part.lines.join(", "),
    click: () => {
      change({ box: part.id, layer: "" });
      if (part.inner >= 0) go({ view: data.views[part.inner] });
      else describe(part);
    },
    mousemove: () => describeOnRest(part), // not on entering: scrolling moves boxes under the pointer
    mouseleave: () => (state.box || state.layer ? describeChosen() : clearTimeout(restTimer)),
    focus: () => describe(part),
  };
}

function zoomBy(factor) {
  const element = chosenPart()?.element;
  setZoom(zoom * factor, element && centreOf(element.getBoundingClientRect()));
  if (element) bringIntoSight(element);
}

function listFindings() {
  const item = (finding) => {
    const { kind, message, affected, isWarning, when, step } = finding;
    const place = placeOfFinding(finding);
    const at = `${step ?? ""}`;
    const click = place ? () => jump({ ...place, at }) : at && (() => revealStep(step));
    const text = [html("b", {}, kind), html("span", {}, withCode(message))];
    const date = at ? html("button", { class: "when", title: "Show it on the timeline", click: () => revealStep(step) }, when)
      : when && html("small", { class: "when" }, when);
    return finding.element = html("li", { class: isWarning ? "warning" : "info" }, date,
      click ? html("button", { click }, text) : html("div", {}, text),
      !place && data.top ? html("small", {}, finding.module ? `Outside ${data.top}` : "About the whole model") : "",
      affected.length ? html("details", {}, html("summary", {}, `Parameters affected: ${affected.length}`), affected.join(", ")) : "");
  };
  const gap = (text) => html("li", { class: "info" }, html("div", {}, html("b", {}, "not checked"), html("span", {}, withCode(text))));
  const items = [...data.findings.map(item), ...data.gaps.map(gap)];
  const calm = data.run ? !data.findings.some(({ isWarning }) => isWarning) && data.run.verdict : !items.length && "No findings.";
  byId("findings").append(...(calm ? [html("li", {}, calm)] : []), ...items);
  byId("count").textContent = items.length > 2 ? `${items.length} in all` : "";
}

function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "Escape" || key === "Backspace") goBack();
  else if ((key === "Enter" || key === " ") && target.matches("g.part")) target.dispatchEvent(new Event("click"));
  else return;
  event.preventDefault();
}

// An entry that this page made has a state. One without is a link, which also sets the controls.
function followAddress() {
  const entry = history.state;
  const kept = entry && state.view ? Object.keys(CONTROLS).map((key) => [key, state[key]]) : [];
  show({ ...stateAt(location.hash), ...Object.fromEntries(kept) }, entry?.camera);
  if (entry) remember("replaceState", entry);
  if (!location.hash && !entry) return; // the findings come first, also for the keyboard
  focusOnChosen();
  if (!entry && (state.box || state.view !== firstView)) byId("graph").scrollIntoView({ block: "nearest" });
}

const revealModule = (name) => jump(placeOfModule(name));
const drawTable = setUpTable(revealModule, (sort) => change({ sort }));
byId("name").textContent = [data.name, data.title].filter(Boolean).join(" · ");
byId("totals").textContent = (data.top ? "The whole model has " : "") + data.notes[0];
const RULES = [
  "A row covers all calls of its module, and a folded row all its layers: it adds them up, and of sizes gives the largest. Click it for each layer's own row.",
  "Shares are of the whole step, which includes what ran outside the model, such as the loss.",
];
byId("notes").append(...[...data.notes.slice(1), ...RULES].map((note) => html("li", {}, withCode(note))));
byId("detail").append("Detail ", ...LEVELS);
byId("colour").append(...COLOURINGS.map(({ name, title }) => html("option", { value: name }, title)));
filled(byId("colour"), { change: ({ target }) => change({ colour: target.value }) });
filled(byId("fold"), { change: ({ target }) => change({ fold: target.checked ? "yes" : "no" }) });
filled(byId("smaller"), { click: () => zoomBy(1 / 1.25) });
filled(byId("larger"), { click: () => zoomBy(1.25) });
filled(byId("fit"), { click: () => setZoom(zoomToFit(shown.figure)) });
filled(canvas, { click: ({ target }) => [canvas, drawing()].includes(target) && (change({ box: "", layer: "" }), describe()) });
document.addEventListener("keydown", onKey);
window.addEventListener("popstate", followAddress);
window.addEventListener("resize", () => { drawChart(revealModule); moveMap(); if (chosenPart()) bringIntoSight(chosenPart().element); });
setUpSearch(jump);
listFindings();
if (data.run) setUpRun();
followAddress();
drawChart(revealModule);
