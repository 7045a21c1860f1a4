// Finds a place in the graph: by name, or from a finding. A place is a view, and the id of a box in it.

const MATCHES_AT_ONCE = 300; // more are added as the list scrolls
const placeOf = (part) => ({ view: part.view, box: part.id });

// A module with no box of its own shows as its first child, or else as its parent.
function placeOfModule(name) {
  if (name === data.top) return { view: firstView };
  const own = ownParts.find(({ module, weights }) => module === name || weights?.includes(name));
  if (own) return { ...placeOf(own), layer: own.module ? "" : name };
  if (!data.rows.some(({ module }) => module === name)) return { view: firstView, remark: `This page has nothing called ${name}.` };
  const child = ownParts.find(({ module }) => module.startsWith(`${name}.`));
  const near = child ? placeOf(child) : placeOfModule(parentOf(name));
  return { ...near, layer: name, remark: `${name} has no box of its own. This is the nearest one.` };
}

function nameOf(part) {
  const trail = trailTo(part.view).slice(1);
  const start = trail.findLastIndex((view) => view.module);
  const path = trail.slice(Math.max(start, 0)).map((view) => view.module || view.label);
  return part.module || [...path, part.lines[0]].join(" › ");
}

// Returns nothing if the finding has no place on this page.
function placeOfFinding({ number, module, op, source, affected, step }) {
  const blamed = ownParts.filter((part) => part.inner < 0 && part.causes.includes(number));
  const rating = (part) => 2 * part.card.some(([, text]) => text === source) + (part.lines[0] === op)
    + nameOf(part).replaceAll(" › ", ".").startsWith(module);
  if (blamed.length) return placeOf(blamed.reduce((best, part) => (rating(part) > rating(best) ? part : best)));
  if (module && data.rows.some((row) => row.module === module)) return placeOfModule(module);
  if (step !== null && !module && !affected.length) return undefined; // it is about the whole run
  const first = data.rows.find((row) => row.module && row.module === parentOf(affected[0] ?? "") && row.ownMarks?.includes(number));
  if (step !== null && first) return placeOfModule(first.module);
  const marked = ownParts.filter((part) => part.marks.includes(number));
  const part = marked.find(({ weights }) => weights?.includes(module)) ?? marked.find(({ inner }) => inner < 0) ?? marked.at(-1);
  return part && placeOf(part);
}

function matchesOf(words) {
  const modules = data.rows.filter(({ module }) => module)
    .map(({ module, type }) => ({ name: module, type, place: () => placeOfModule(module) }));
  const others = ownParts.filter(({ module }) => !module)
    .map((part) => ({ name: nameOf(part), type: "", place: () => placeOf(part) }));
  const found = [...modules, ...others]
    .filter(({ name, type }) => words.every((word) => `${name} ${type}`.toLowerCase().includes(word)));
  const rank = ({ name, type }) => (name.toLowerCase().endsWith(words.at(-1)) ? 0 : type.toLowerCase() === words.at(-1) ? 1 : 2);
  return found.sort((a, b) => rank(a) - rank(b));
}

// `jump` goes to a place.
function setUpSearch(jump) {
  const [field, list] = [byId("search"), byId("matches")];
  let waiting = [];
  let scrolledTo = null; // where the page was when the key for searching was pressed
  const close = () => {
    list.hidden = true;
    canvas.focus({ preventScroll: true });
    if (scrolledTo !== null) window.scrollTo(0, scrolledTo);
    scrolledTo = null;
  };
  const item = ({ name, type, place }) => html("li", {},
    html("button", { click: () => { close(); jump(place()); } }, name, " ", html("small", {}, type)));
  const listMore = () => list.append(...waiting.splice(0, MATCHES_AT_ONCE).map(item));
  const search = () => {
    const words = field.value.toLowerCase().split(/\s+/).filter(Boolean);
    waiting = words.length ? matchesOf(words) : [];
    const count = ["Nothing has this name.", "1 match"][waiting.length] ?? `${waiting.length} matches`;
    list.replaceChildren(html("li", {}, html("p", { class: "hint" }, count)));
    listMore();
    list.hidden = !words.length;
    list.scrollTop = 0;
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
  document.addEventListener("click", ({ target }) => {
    if (byId("finder").contains(target)) return;
    list.hidden = true;
    scrolledTo = null;
  });
}
