// The page's behaviour. All data comes from page.py. Only Graphviz's SVG goes in as markup; the rest goes in as text.
"use strict";

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const VIEWS = ["forward", "backward", "fusion"];
const READABLE = 0.85; // the smallest scale at which a picture opens
const PLAY_MS = 1100;
const MAX_RESULTS = 60;
const HELP = {
  title: "Click an op, a box or a kernel",
  subtitle: "Drag to pan. Scroll to move, and pinch or Ctrl-scroll to zoom. Double-click a box to open or close it.",
  sections: [{
    title: "Keys",
    rows: [
      ["1  2  3", "forward, backward, fusion"],
      ["j  k", "select the next or previous node"],
      ["Tab, Enter", "move the focus; select"],
      ["o", "open or close the selected box"],
      ["c", "close the box around the selection"],
      ["n  p  space", "backward pass: step, go back, play"],
      ["/", "search; Enter goes to the next match"],
      ["arrows", "pan"],
      ["+  -  0", "zoom in, out, fit"],
      ["r", "reset the boxes"],
      ["t", "light or dark"],
      ["Esc", "clear the search and the selection"],
    ],
  }],
};

const state = { view: null, layouts: {}, selected: null, step: -1, timer: null, matches: [], x: 0, y: 0, scale: 1 };
const view = () => data.views[state.view];
const layout = () => view().layouts[state.layouts[state.view] ?? 0];
const entryOf = (id) => view().boxes[id] ?? data.entries[id];
const drawn = (id) => id && $("paper").querySelector(`[id="${id}"]`);

function make(tag, text, parent) {
  const element = document.createElement(tag);
  if (text) element.textContent = text;
  parent?.append(element);
  return element;
}

// Pan and zoom

function place(x, y, scale = state.scale) {
  Object.assign(state, { x, y, scale });
  $("paper").style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
}

/** All of the picture; or, where that would be too small to read, its top. */
function fit(readable = false) {
  const [{ clientWidth: width, clientHeight: height }, size] = [$("canvas"), $("paper").firstChild.viewBox.baseVal];
  const across = (width - 16) / size.width;
  let scale = Math.min(across, (height - 16) / size.height, 1.5);
  if (readable && scale < READABLE) scale = Math.min(Math.max(across, READABLE), 1);
  place(Math.max((width - size.width * scale) / 2, 8), Math.max((height - size.height * scale) / 2, 8), scale);
}

function zoom(factor, x = $("canvas").clientWidth / 2, y = $("canvas").clientHeight / 2) {
  const scale = Math.min(Math.max(state.scale * factor, 0.03), 6);
  place(x - ((x - state.x) * scale) / state.scale, y - ((y - state.y) * scale) / state.scale, scale);
}

/** With room around it for its neighbours, but without moving the picture's edge in further than need be. */
function bringIntoSight(element) {
  const [box, all, canvas] = [element, $("paper"), $("canvas")].map((each) => each.getBoundingClientRect());
  const shift = (low, high, room) => {
    const before = canvas[low] + 8 - Math.max(box[low] - room, all[low]);
    const after = canvas[high] - 8 - Math.min(box[high] + room, all[high]);
    return before > 0 ? before : Math.max(Math.min(after, 0), before);
  };
  place(state.x + shift("left", "right", 20), state.y + shift("top", "bottom", Math.min(130, canvas.height / 4)));
}

// Layouts

const pathOf = (id) => view().paths[view().drawnAs[id] ?? id] ?? [];

/** The id of the node that `id` is drawn as, or in. */
const visible = (id) => pathOf(id).find((box) => !layout().open.includes(box)) ?? view().drawnAs[id] ?? id;

/** Of the layouts that `suits` accepts, the index of the one nearest to the present one; or -1. */
function nearest(suits) {
  const now = layout().open;
  const distance = ({ open }) => open.filter((id) => !now.includes(id)).length + now.filter((id) => !open.includes(id)).length;
  const [best] = view().layouts.filter(({ open }) => suits(open)).sort((a, b) => distance(a) - distance(b));
  return view().layouts.indexOf(best);
}

function toggledLayout(box) {
  const isOpen = layout().open.includes(box);
  if (!view().boxes[box]) return -1;
  return nearest((open) => open.includes(box) !== isOpen && pathOf(box).every((above) => open.includes(above)));
}

function draw(index = state.layouts[state.view] ?? 0) {
  state.layouts[state.view] = index;
  $("paper").innerHTML = layout().svg;
  const svg = $("paper").firstChild;
  for (const side of ["width", "height"]) svg.setAttribute(side, svg.viewBox.baseVal[side]);
  for (const node of svg.querySelectorAll(".node, .cluster")) {
    node.setAttribute("tabindex", "0");
    node.setAttribute("role", "button");
    node.setAttribute("aria-label", [...node.querySelectorAll("text")].map((text) => text.textContent).join(" "));
  }
  $("reset").disabled = index === 0;
  highlight();
}

/** The box stays where it is on the screen. */
function toggle(box) {
  const [index, before] = [toggledLayout(box), drawn(box)?.getBoundingClientRect()];
  if (index < 0) return;
  draw(index);
  const after = drawn(box).getBoundingClientRect();
  if (before) place(state.x + (before.left + before.right - after.left - after.right) / 2, state.y + before.top - after.top);
  select(box, { focus: true });
}

function show(name) {
  if (name === state.view) return;
  if (!data.views[name]) return describe({ title: "Fusion", subtitle: data.missing, sections: [] });
  stopStepping();
  if (view()?.boxes[state.selected]) state.selected = null; // each view numbers its own boxes
  state.view = name;
  for (const tab of $("tabs").children) tab.setAttribute("aria-pressed", tab.dataset.view === name);
  $("fact-text").textContent = view().facts.join("  ·  ");
  $("alarm").textContent = view().alarm;
  $("stepper").hidden = name !== "backward" || !data.steps.length;
  $("legend").replaceChildren();
  for (const [style, meaning] of view().legend) make("span", meaning, $("legend")).className = `key-${style}`;
  make("span", view().keys, $("legend"));
  draw();
  fit(true);
  if ($("search").value) search();
  else select(drawn(visible(state.selected)) ? state.selected : null);
}

// Selecting, and the panel

function highlight() {
  const mark = (ids, name) => ids.forEach((id) => drawn(visible(id))?.classList.add(name));
  for (const element of $("paper").querySelectorAll("g")) element.classList.remove("selected", "target", "lit", "waiting", "found", "pending");
  mark(state.matches, "found");
  const step = data.steps[state.step];
  const chosen = visible(step?.at ?? state.selected);
  mark([chosen], "selected");
  const reached = new Set(data.steps.slice(0, state.step + 1).flatMap((each) => [each.at, ...each.to]).map(visible));
  for (const edge of $("paper").querySelectorAll(".edge")) {
    const [tail, head] = edge.id.split("-");
    edge.classList.toggle("lit", head === chosen || (!step && tail === chosen));
    edge.classList.toggle("waiting", Boolean(step) && !(reached.has(tail) && reached.has(head)));
  }
  if (!step) return;
  mark(step.to.filter((id) => visible(id) !== chosen), "target");
  const done = new Set(data.steps.slice(0, state.step + 1).map(({ at }) => visible(at)));
  const expecting = new Set(data.steps.slice(state.step + 1).flatMap(({ to }) => to).map(visible));
  for (const node of $("paper").querySelectorAll(".node")) {
    node.classList.toggle("waiting", !reached.has(node.id));
    node.classList.toggle("pending", expecting.has(node.id) && !done.has(node.id)); // hides its gradient, for now
  }
}

function select(id, { focus = false, pan = true } = {}) {
  stopStepping();
  state.selected = entryOf(id) ? id : null;
  highlight();
  describe(entryOf(id) ?? HELP, id);
  const element = drawn(visible(state.selected));
  if (element && pan) bringIntoSight(element);
  if (focus) element?.focus({ preventScroll: true });
}

/** Go to something that may be in another view, or inside closed boxes. */
function reveal(target, options) {
  const [id, home] = target.split(":").reverse(); // a box of another view comes with that view's name
  if (home) show(home);
  const inView = (name) => (data.views[name]?.drawnAs[id] ?? id) in (data.views[name]?.paths ?? {});
  if (!inView(state.view) && !drawn(id)) show(VIEWS.find(inView) ?? "forward");
  const index = nearest((open) => pathOf(id).every((box) => open.includes(box)));
  if (index >= 0 && index !== state.layouts[state.view]) draw(index);
  select(entryOf(id) ? id : visible(id), options);
}

function describe(entry, id) {
  const panel = $("panel");
  panel.replaceChildren(make("h2", entry.title), make("p", entry.subtitle));
  panel.scrollTop = 0;
  if (toggledLayout(id) >= 0) {
    const button = make("button", layout().open.includes(id) ? "Close this box" : "Open this box", panel);
    Object.assign(button, { id: "toggle", title: "Key: o", onclick: () => toggle(id) });
  }
  for (const { title, rows, links, code } of entry.sections) {
    make("h3", title, panel);
    const block = make(rows || links ? "ul" : "pre", "", panel);
    for (const [name, value] of rows ?? []) {
      const row = make("li", "", block);
      if (name) make("b", name, row).after(" ");
      make("span", value, row);
    }
    for (const [text, target] of links ?? []) {
      if (target) make("button", text, make("li", "", block)).onclick = () => reveal(target, { focus: true });
      else make("li", text, block);
    }
    if (code !== undefined) addCode(data.code[code], block);
  }
}

/** A line that is too long goes on below, indented further than it began. */
function addCode(code, block) {
  for (const line of code.split("\n")) {
    const row = make("span", `${line}\n`, block);
    row.style.setProperty("--hang", `${line.length - line.trimStart().length + 4}ch`);
    row.classList.toggle("comment", /^\s*(\/\/|# )/.test(line));
  }
}

function selectNeighbour(direction) {
  const spot = (element) => {
    const { left, top, height } = element.getBoundingClientRect();
    return [left / state.scale, (top + (element.matches(".node") ? height / 2 : 0)) / state.scale];
  };
  const order = (a, b) => {
    const [across, down] = spot(a).map((at, axis) => at - spot(b)[axis]);
    return state.view === "fusion" ? Math.round(across / 500) || down : Math.round(down / 4) || across;
  };
  const nodes = [...$("paper").querySelectorAll(".node, .cluster")].filter((node) => entryOf(node.id)).sort(order);
  const at = nodes.indexOf(drawn(visible(state.selected)));
  if (nodes.length) select(nodes.at(at < 0 ? Math.min(direction, 0) : (at + direction) % nodes.length).id, { focus: true });
}

// Search

function search() {
  stopStepping();
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const here = (id) => view().boxes[id] || drawn(visible(id));
  const all = Object.entries({ ...view().boxes, ...data.entries });
  const found = all.filter(([id, { find }]) => words.length && words.every((word) => find.toLowerCase().includes(word)) && here(id));
  state.matches = found.map(([id]) => id);
  select(null);
  if (!words.length) return;
  const links = found.slice(0, MAX_RESULTS).map(([id, { title, subtitle }]) => [`${title}  ${subtitle}`, id]);
  const title = `${found.length || "No"} ${found.length === 1 ? "match" : "matches"}`;
  describe({ title, subtitle: `in the ${state.view} view`, sections: links.length ? [{ title: "Go to", links }] : [] });
}

// The stepper

function pause() {
  clearInterval(state.timer);
  state.timer = null;
  $("play").textContent = "Play";
}

function setStep(step) {
  state.step = step;
  const cut = data.allSteps > data.steps.length ? ` (the first of ${data.allSteps})` : "";
  $("progress").textContent = `${step + 1} / ${data.steps.length}${cut}`;
  $("position").value = step + 1;
}

function stopStepping() {
  pause();
  setStep(-1);
}

function stepTo(step) {
  if (!data.steps.length) return;
  show("backward");
  if (step < 0) return select(null);
  if (step >= data.steps.length - 1) pause();
  setStep(Math.min(step, data.steps.length - 1));
  state.selected = null;
  highlight();
  describe(data.steps[state.step]);
  const element = drawn(visible(data.steps[state.step].at));
  if (element) bringIntoSight(element);
}

function stepBy(count) {
  pause();
  stepTo(state.step + count);
}

function play() {
  if (state.timer) return pause();
  stepTo((state.step + 1) % data.steps.length);
  if (state.step >= data.steps.length - 1) return;
  state.timer = setInterval(() => stepTo(state.step + 1), PLAY_MS);
  $("play").textContent = "Pause";
}

// Input

const nodeAt = (event) => event.target.closest?.(".node, .cluster");
const pointers = new Map();
let dragged = false;

$("canvas").addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  pointers.set(event.pointerId, event);
  dragged = false;
});
addEventListener("pointermove", (event) => {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  const [dx, dy] = [event.clientX - before.clientX, event.clientY - before.clientY];
  if (!dragged && Math.hypot(dx, dy) < 4) return;
  const other = [...pointers.values()].find((each) => each !== before);
  const gap = (from) => Math.hypot(from.clientX - other.clientX, from.clientY - other.clientY) || 1;
  if (other) zoom(gap(event) / gap(before));
  else place(state.x + dx, state.y + dy);
  pointers.set(event.pointerId, event);
  $("canvas").classList.toggle("dragged", (dragged = true));
});
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, (event) => {
    pointers.delete(event.pointerId);
    $("canvas").classList.remove("dragged");
  });
}
$("canvas").addEventListener("wheel", (event) => {
  event.preventDefault();
  const [corner, unit] = [$("canvas").getBoundingClientRect(), event.deltaMode ? 30 : 1];
  const pinch = Math.exp(-Math.max(-30, Math.min(30, event.deltaY * unit)) / 150);
  if (event.ctrlKey || event.metaKey) zoom(pinch, event.clientX - corner.left, event.clientY - corner.top);
  else place(state.x - event.deltaX * unit, state.y - event.deltaY * unit);
}, { passive: false });
$("canvas").addEventListener("click", (event) => {
  if (!dragged) select(nodeAt(event)?.id, { pan: false });
});
$("canvas").addEventListener("dblclick", (event) => toggle(nodeAt(event)?.id));
$("canvas").addEventListener("focusin", (event) => {
  if (nodeAt(event) && event.target.matches(":focus-visible")) bringIntoSight(event.target);
});

$("search").addEventListener("input", search);
$("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !state.matches.length) return;
  reveal(state.matches[(state.matches.indexOf(state.selected) + 1) % state.matches.length]);
});
$("position").addEventListener("input", () => stepBy($("position").value - 1 - state.step));

const focusedOrSelected = (event) => nodeAt(event)?.id ?? visible(state.selected);
const keys = {
  ...Object.fromEntries(VIEWS.map((name, i) => [i + 1, () => show(name)])),
  t: () => document.documentElement.classList.toggle("dark"),
  "?": () => select(null),
  "+": () => zoom(1.25),
  "=": () => zoom(1.25),
  "-": () => zoom(0.8),
  0: () => fit(),
  r: () => (draw(0), fit(true), select(null)),
  n: () => stepBy(1),
  p: () => stepBy(-1),
  " ": play,
  j: () => selectNeighbour(1),
  k: () => selectNeighbour(-1),
  o: (event) => toggle(focusedOrSelected(event)),
  c: (event) => toggle(pathOf(focusedOrSelected(event)).at(-1)),
  Enter: (event) => select(focusedOrSelected(event)),
  "/": () => $("search").select(),
  ArrowLeft: () => place(state.x + 80, state.y),
  ArrowRight: () => place(state.x - 80, state.y),
  ArrowUp: () => place(state.x, state.y + 80),
  ArrowDown: () => place(state.x, state.y - 80),
};
for (const button of document.querySelectorAll("[data-key]")) button.onclick = keys[button.dataset.key];
addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    $("search").value = "";
    document.activeElement.blur();
    return search();
  }
  const isOwn = event.target === $("search")
    || (event.target.matches("button") && [" ", "Enter"].includes(event.key))
    || (event.target.closest("#position, #panel") && event.key.startsWith("Arrow"));
  if (isOwn || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  keys[event.key](event);
});

const darkSystem = matchMedia("(prefers-color-scheme: dark)");
darkSystem.onchange = () => document.documentElement.classList.toggle("dark", darkSystem.matches);
darkSystem.onchange();
$("position").max = data.steps.length;
show(data.first);
