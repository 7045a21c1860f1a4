// Which piece of a drawing is in sight: zoom, scrolling, and the small map of the whole.

const READABLE = 0.75; // the smallest zoom at which a drawing opens
const LEGIBLE = 0.5; // but the overview goes down to this, to be whole
const LARGEST_FIT = 1.15;
const [MAP_WIDTH, MAP_HEIGHT] = [300, 100];
const canvas = byId("canvas");
let zoom = 1;

const drawing = () => canvas.querySelector("svg");
const centreOf = ({ x, y, width, height }) => [x + width / 2, y + height / 2];

// Returns the zooms at which a figure fills the window's width, and its height.
function fits(figure) {
  const [width, height] = (layoutOf(figure)?.size ?? [1, 1]).map((side) => side + 2 * MARGIN);
  return [(canvas.offsetWidth - 18) / width, (canvas.offsetHeight - 2) / height];
}
const zoomToFit = (figure) => Math.min(LARGEST_FIT, ...fits(figure));

// What lies at `anchor`, a point of the screen, stays there.
function setZoom(value, anchor = centreOf(canvas.getBoundingClientRect())) {
  zoom = Math.min(Math.max(value, 0.02), 3);
  byId("scale").textContent = `${Math.round(100 * zoom)}%`;
  if (!drawing()) return;
  const before = drawing().getBoundingClientRect();
  const { width, height } = drawing().viewBox.baseVal;
  filled(drawing(), { width: width * zoom, height: height * zoom });
  const after = drawing().getBoundingClientRect();
  const [x, y] = anchor;
  canvas.scrollBy(
    after.x + ((x - before.x) * after.width) / before.width - x,
    after.y + ((y - before.y) * after.height) / before.height - y);
  moveMap();
}

function bringIntoSight(element) {
  const [box, frame] = [element, canvas].map((each) => each.getBoundingClientRect());
  const [[x, y], [middleX, middleY]] = [box, frame].map(centreOf);
  const isBeside = box.left < frame.left || box.right > frame.left + canvas.clientWidth;
  const isBeyond = box.top < frame.top || box.bottom > frame.top + canvas.clientHeight;
  canvas.scrollBy(isBeside ? x - middleX : 0, isBeyond ? y - middleY : 0);
}

// A figure opens whole if that takes no zoom below `least`, and otherwise at a warning's cause or at its start.
function aimAt(figure, least) {
  const whole = zoomToFit(figure);
  setZoom(whole >= least ? whole : Math.min(Math.max(fits(figure)[0], READABLE), 0.9));
  canvas.scrollTo((canvas.scrollWidth - canvas.clientWidth) / 2, 0);
  const boxes = figure.parts.filter(({ element }) => !element.matches(".title, .idle:not(.cause)"));
  const first = boxes.find((part) => part.causes.length) ?? figure.parts.find((part) => part.marks.length) ?? boxes[0];
  if (first) bringIntoSight(first.element);
}

const savedCamera = () => [zoom, canvas.scrollLeft, canvas.scrollTop];

function restoreCamera([scale, left, top]) {
  setZoom(scale);
  canvas.scrollTo(left, top);
}

function drawMap(figure) {
  byId("map").replaceChildren();
  byId("map").hidden = true;
  if (!drawing()) return;
  const { width, height } = drawing().viewBox.baseVal;
  const scale = Math.min(MAP_WIDTH / width, MAP_HEIGHT / height);
  const { frames, boxes } = layoutOf(figure);
  const outlines = figure.parts.map((part, number) => {
    const [x, y, width, height] = frames[number] ?? boxes[number];
    const outline = part.marks.length ? "stroke: var(--cause)" : "";
    const style = frames[number] ? `fill: none; ${outline}` : part.causes.length ? `fill: var(--cause); stroke: var(--cause); stroke-width: 3` : outline;
    return svg("rect", { x, y, width, height, style, fill: part.element.querySelector(".face").getAttribute("fill") });
  });
  const click = ({ clientX, clientY, currentTarget }) => {
    const map = currentTarget.getBoundingClientRect();
    canvas.scrollTo(
      ((clientX - map.x) / map.width) * canvas.scrollWidth - canvas.clientWidth / 2,
      ((clientY - map.y) / map.height) * canvas.scrollHeight - canvas.clientHeight / 2);
  };
  const size = { width: Math.max(width * scale, 24), height: Math.max(height * scale, 24), preserveAspectRatio: "none" };
  byId("map").append(svg("svg", { ...size, viewBox: drawing().getAttribute("viewBox"), click }, outlines, svg("rect", { class: "seen" })));
}

function moveMap() {
  const seen = byId("map").querySelector(".seen");
  if (!seen) return;
  const { scrollLeft, scrollTop, scrollWidth, scrollHeight, clientWidth, clientHeight } = canvas;
  byId("map").hidden = scrollWidth <= clientWidth + 1 && scrollHeight <= clientHeight + 1;
  filled(seen, { x: scrollLeft / zoom - MARGIN, y: scrollTop / zoom - MARGIN, width: clientWidth / zoom, height: clientHeight / zoom });
}

let dragged = null; // pixels since the button went down, unless that was on a scroll bar
filled(canvas, {
  scroll: moveMap,
  mousedown: ({ target, offsetX, offsetY }) =>
    (dragged = target !== canvas || (offsetX < canvas.clientWidth && offsetY < canvas.clientHeight) ? 0 : null),
  mouseleave: () => (dragged = null),
  mousemove: ({ buttons, movementX, movementY }) => {
    if (buttons !== 1 || dragged === null) return;
    dragged += Math.hypot(movementX, movementY);
    canvas.scrollBy(-movementX, -movementY);
  },
  wheel: (event) => {
    if (!event.ctrlKey || !drawing()) return; // a pinch on a touchpad sets it too
    event.preventDefault();
    setZoom(zoom * 1.01 ** -Math.max(-15, Math.min(event.deltaY, 15)), [event.clientX, event.clientY]);
  },
});
canvas.addEventListener("click", (event) => event.detail && dragged > 6 && event.stopPropagation(), true);
