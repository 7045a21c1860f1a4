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

function describe(part) {
  clearTimeout(restTimer);
  if (!part) return byId("card").replaceChildren(...HINTS.map((hint) => html("p", { class: "hint" }, hint)));
  const numbers = METRICS.map((metric) => {
    const value = part.numbers[metric.name];
    const share = value !== null && hasShare(metric) ? ` · ${written(shareOf(value, metric), "share")}` : "";
    return [metric.title, written(value, metric.unit) + share];
  });
  const facts = [["Status", part.status], ...part.card, ...numbers].filter(([, text]) => text);
  const warnings = data.findings.filter(({ number }) => [...part.causes, ...part.marks].includes(number));
  byId("card").replaceChildren(
    html("h3", {}, part.heading ?? (part.module || part.lines[0])),
    ...warnings.map(({ message, when }) => html("p", { class: "blame" }, when && html("b", {}, `At ${when}: `), withCode(message))),
    html("dl", {}, facts.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)])));
}
