// Finds a place in the graph: by name, or from a finding. A place is a view, and the id of a box in it.

const MATCHES_AT_ONCE = 300; // more are added as the list scrolls
const placeOf = (part) => ({ view: part.view, box: part.id });

// A module with no box of its own shows as its first child, or else as its parent.
// `layer` names the module or weight where the box is not all of it, or is more.
function placeOfModule(name) {
  if (name === data.top) return { view: firstView, layer: name || WHOLE };
  const own = ownParts.find(({ module, weights }) => module === name || weights.includes(name));
  const row = rowOf(name);
  if (own) return { ...placeOf(own), layer: `${row?.values}` === `${own.values}` ? "" : name };
  if (!row) return { view: firstView, remark: `This page has nothing called ${name}.` };
  const child = ownParts.find(({ module }) => module.startsWith(`${name}.`));
  const near = child ? placeOf(child) : placeOfModule(parentOf(name));
  return { ...near, layer: name, remark: `${name} has no box of its own. This is the nearest one.` };
}

function nameIn(view, title) {
  const trail = trailTo(view).slice(1);
  const start = trail.findLastIndex(({ module }) => module);
  return [...trail.slice(Math.max(start, 0)).map(({ module, label }) => module || label), title].join(" › ");
}
const nameOf = (part) => part.module || nameIn(part.view, part.lines[0]);

// Returns nothing if the finding has no place on this page.
function placeOfFinding({ number, module, op, source, affected, step }) {
  const blamed = ownParts.filter((part) => part.inner < 0 && part.causes.includes(number));
  const rating = (part) => 2 * part.card.some(([, text]) => text === source) + (part.lines[0] === op)
    + nameOf(part).replaceAll(" › ", ".").startsWith(module);
  if (blamed.length) return placeOf(blamed.reduce((best, part) => (rating(part) > rating(best) ? part : best)));
  if (module && rowOf(module)) return placeOfModule(module);
  if (step !== null && !module && !affected.length) return undefined; // it is about the whole run
  const first = data.rows.find((row) => row.module && row.module === parentOf(affected[0] ?? "") && row.ownMarks?.includes(number));
  if (step !== null && first) return placeOfModule(first.module);
  const marked = ownParts.filter((part) => part.marks.includes(number));
  const part = marked.find(({ weights }) => weights.includes(module)) ?? marked.find(({ inner }) => inner < 0) ?? marked.at(-1);
  return part && placeOf(part);
}

// Returns every module, weight, box and op. `tags` has a class, and the ops of a box that does not open.
function searchable() {
  const opsIn = new Map(ownParts.map(({ module, ops }) => [module, ops]));
  const byName = (name, ...tags) => ({ name, tags, place: () => placeOfModule(name) });
  const undrawn = (view) => data.undrawn[view.undrawn].map((op) =>
    ({ name: nameIn(view, op), tags: [], isUndrawn: true, place: () => ({ view, remark: `${op} ran here, but is not drawn.` }) }));
  return [
    ...data.rows.filter(({ module }) => module).map(({ module, type }) => byName(module, type, ...opsIn.get(module) ?? [])),
    ...ownParts.filter(({ module, kind }) => !module && kind !== "parameter")
      .map((part) => ({ name: nameOf(part), tags: part.ops.filter((op) => op !== part.lines[0]), place: () => placeOf(part) })),
    ...[...new Set(ownParts.flatMap(({ weights }) => weights))].map((name) => byName(name)),
    ...data.views.flatMap(undrawn),
  ];
}

function matchesOf(words) {
  const last = words.at(-1);
  const rank = ({ name, tags }) => (name.toLowerCase().endsWith(last) ? 0 : tags.some((tag) => tag.toLowerCase() === last) ? 1 : 2);
  return searchable().filter(({ name, tags }) => words.every((word) => [name, ...tags].join(" ").toLowerCase().includes(word)))
    .sort((a, b) => rank(a) - rank(b));
}

// `jump` goes to a place.
function setUpSearch(jump) {
  const [field, list] = [byId("search"), byId("matches")];
  let waiting = [];
  let scrolledTo = null; // where the page was when the key for searching was pressed
  const close = () => {
    if (scrolledTo !== null) window.scrollTo(0, scrolledTo);
    canvas.focus({ preventScroll: true });
  };
  const item = ({ name, tags, isUndrawn, place }) => html("li", {}, // the arrow keys move in the list, and Tab leaves it
    html("button", { tabindex: -1, click: () => { close(); jump(place()); } }, name, " ", html("small", {}, isUndrawn ? "not drawn" : tags.join(" · "))));
  const listMore = () => list.append(...waiting.splice(0, MATCHES_AT_ONCE).map(item));
  const search = () => {
    const words = field.value.toLowerCase().split(/\s+/).filter(Boolean);
    waiting = words.length ? matchesOf(words) : [];
    const count = ["Nothing has this name.", "1 match"][waiting.length] ?? `${waiting.length} matches`;
    list.replaceChildren(html("li", {}, html("p", { class: "hint" }, count)));
    listMore();
    list.hidden = !words.length;
    list.scrollTop = 0;
    list.scrollIntoView({ block: "nearest" });
  };
  filled(field, { input: search, focus: search });
  filled(list, { scroll: () => list.scrollTop + 2 * list.clientHeight > list.scrollHeight && listMore() });
  byId("finder").addEventListener("keydown", (event) => {
    event.stopPropagation();
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const choices = [field, ...list.querySelectorAll("button")];
    if (step) choices[choices.indexOf(event.target) + step]?.focus();
    else if (event.key === "Enter" && event.target === field) choices[1]?.click();
    else if (event.key === "Escape") {
      field.value = "";
      close();
    } else return;
    event.preventDefault();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    scrolledTo = window.scrollY;
    field.focus();
    field.select();
  });
  filled(byId("finder"), { focusout: ({ relatedTarget }) => byId("finder").contains(relatedTarget) || (scrolledTo = null) });
}
