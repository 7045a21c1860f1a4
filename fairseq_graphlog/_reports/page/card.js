// The card beside the drawing.

const REST = 250; // milliseconds. A pointer that only crosses a box, on its way to the card, changes nothing
const HINTS = [
  "Rest the pointer on a box for its numbers. Click a frame or a box with a second outline to go inside, and any other to keep its card.",
  "Back or Escape returns, and the address is a link to what you see. Drag to move, and Ctrl + wheel to zoom. Tab moves and Enter opens.",
];
let restTimer;

function describeOnRest(part) {
  clearTimeout(restTimer);
  restTimer = setTimeout(() => describe(part), REST);
}

// A module that was chosen by name has its row's numbers, even if its box is one call of several.
function describeChosen() {
  const [part, row] = [chosenPart(), rowOf(state.layer)];
  if (!row) return describe(part);
  const card = [["Class", row.type], ["Output", row.shape], ["Tied to", row.ties], ["Covers", "the whole module, as in the table"],
    ["Parameters", row.parameters && row.parameters.toLocaleString("en")]];
  const isOwn = part?.module === row.module;
  describe({ ...row, heading: state.layer, card, causes: isOwn ? part.causes : [], marks: isOwn ? part.marks : row.marks });
}

function describe(part) {
  clearTimeout(restTimer);
  if (!part) return byId("card").replaceChildren(...HINTS.map((hint) => html("p", { class: "hint" }, hint)));
  const numbers = METRICS.map((metric) => {
    const value = part.numbers[metric.name];
    const share = value !== null && hasShare(metric) ? ` · ${written(shareOf(value, metric), "share")}` : "";
    return [metric.title, written(value, metric.unit) + share];
  });
  const facts = [["Status", part.status], ...part.card, ...numbers].filter(([, text]) => text);
  const warnings = (numbers, role, style) => data.findings.filter(({ number }) => numbers.includes(number)).map(({ message, when }) =>
    html("p", { class: style }, html("small", {}, role), when && html("b", {}, `At ${when}: `), withCode(message)));
  byId("card").replaceChildren(
    html("h3", {}, part.heading ?? (part.module || part.lines[0])),
    ...warnings(part.causes, part.inner < 0 ? "Caused here" : "Caused inside", "blame"),
    ...warnings(part.marks, "Affects it"),
    html("dl", {}, facts.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)])));
}
