// Draws each job's timeline from the JSON beside it. Only what is in view is drawn, and at most one
// shape to a pixel, so that thousands of generations stay quick. Text is only ever set as text.
"use strict";

const ROW = 18, NAME_LINE = 14, LETTER = 6.7, AXIS = 22, CURVE = 96, LANE = 24, LEAST_MARGIN = 80;
const TICKS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800,
  3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800, 2592000, 31536000];
const SHAPES = {
  round: "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
  diamond: "m0-6l6 6l-6 6l-6-6z",
  triangle: "m0-6l6 11h-12z",
};
const SHAPE_OF = { failure: "round", checkpoint: "round", lost: "diamond", leave: "diamond" };
const tip = document.getElementById("tip");

function add(parent, name, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

class Timeline {
  constructor(section) {
    this.data = JSON.parse(section.querySelector("script").textContent);
    this.job = section.closest("article").id;
    this.top = section.querySelector(".top");
    this.rows = section.querySelector(".rows");
    this.reset = section.querySelector("button");
    this.all = [0, Math.max(this.data.length, 0.1)];
    this.view = this.all;
    this.reset.addEventListener("click", () => this.show(this.all));
    for (const part of [this.top, this.rows]) {
      part.addEventListener("pointerdown", (event) => this.press(event));
      part.addEventListener("pointermove", (event) => this.hover(event));
      part.addEventListener("pointerleave", () => (tip.hidden = true));
    }
    // The rows' own width, which a scroll bar narrows.
    new ResizeObserver(() => {
      if (this.rows.clientWidth !== this.width) requestAnimationFrame(() => this.show(this.view));
    }).observe(this.rows);
    this.show(this.all);
  }

  show(view) {
    this.view = view;
    this.reset.disabled = view === this.all;
    this.width = this.rows.clientWidth;
    // Names that would crowd out the chart go above their rows.
    const forNames = this.data.rows.reduce((most, row) => Math.max(most, row.name.length * LETTER + 12), 0);
    this.namesAbove = forNames > this.width / 3;
    this.left = this.namesAbove ? LEAST_MARGIN : Math.max(forNames, LEAST_MARGIN);
    this.right = this.width - 12;
    this.drawTop();
    this.drawRows();
  }

  x(time) {
    const [from, to] = this.view;
    return this.left + ((time - from) / (to - from)) * (this.right - this.left);
  }

  clock(time) {
    return new Date(Math.round((this.data.origin + time) * 1000)).toISOString();
  }

  canvas(parent, height) {
    const holder = document.createDocumentFragment();
    const svg = add(holder, "svg", { width: this.width, height });
    parent.replaceChildren(holder);
    return svg;
  }

  box(svg, [start, end], y, height, name, least = 1) {
    if (end < this.view[0] || start > this.view[1]) return null;
    const x = Math.max(this.x(start), this.left);
    const width = Math.max(Math.min(this.x(end), this.right) - x, least);
    const key = `${name} ${y} ${Math.round(x)} ${Math.round(width)}`;
    if (key === this.lastBox) return null;
    this.lastBox = key;
    return add(svg, "rect", { x, y, width, height, class: name });
  }

  mark(svg, time, y, kind, text) {
    if (time < this.view[0] || time > this.view[1]) return;
    const d = `M${this.x(time)} ${y}${SHAPES[SHAPE_OF[kind] ?? "triangle"]}`;
    add(svg, "path", { d, class: `mark ${kind}` }).tip = `${this.clock(time).slice(11, 23)}  ${text}`;
  }

  ticks() {
    const [from, to] = this.view, origin = this.data.origin;
    const least = ((to - from) * 95) / Math.max(this.right - this.left, 95);
    const step = TICKS.find((tick) => tick >= least) ?? least;
    const [start, end] = step < 1 ? [11, 22] : step < 60 ? [11, 19] : step < 3600 ? [11, 16] : step < 86400 ? [5, 16] : [0, 10];
    const ticks = [];
    for (let n = Math.ceil((origin + from) / step); n * step - origin <= to; n++) {
      const time = n * step - origin;
      ticks.push([this.x(time), this.clock(time).slice(start, end).replace("T", " ")]);
    }
    return ticks;
  }

  backdrop(svg, y, bottom) {
    for (const [x] of this.ticks()) add(svg, "line", { x1: x, x2: x, y1: y, y2: bottom, class: "grid" });
  }

  pauses(svg, y, bottom) {
    const inView = this.data.pauses.filter(([start, end]) => end >= this.view[0] && start <= this.view[1]);
    // Hundreds of bands would hide all else, so then only those that have a width are drawn.
    const isCrowded = inView.length > (this.right - this.left) / 12;
    for (const pause of inView) {
      if (isCrowded && this.x(pause[1]) - this.x(pause[0]) < 2) continue;
      const band = this.box(svg, pause, y, bottom - y, `pause ${pause[3]}`, 2);
      if (band) {
        band.anchor = `${this.job}-${pause[2]}`;
        band.tip = document.getElementById(band.anchor).querySelector(".cause").textContent;
      }
    }
  }

  drawTop() {
    const { steps, checkpoints, generations } = this.data;
    const hasCurve = steps.length > 0 || checkpoints.length > 0;
    const lane = AXIS + (hasCurve ? CURVE : 0), bottom = lane + LANE;
    const svg = this.canvas(this.top, bottom);
    this.backdrop(svg, AXIS - 4, bottom);
    this.pauses(svg, AXIS - 4, bottom);
    for (const [x, label] of this.ticks()) {
      if (x < this.width - 34) add(svg, "text", { x, y: 12, "text-anchor": "middle" }, label);
    }
    add(svg, "text", { x: 0, y: lane + 15 }, "Generation");
    generations.forEach((generation, place) => {
      const [, , number, size, cause] = generation;
      const box = this.box(svg, generation, lane + 3, LANE - 7, `generation${place % 2 && generations.length < 200 ? " odd" : ""}`);
      if (!box) return;
      box.tip = `Generation ${number}: ${size}\nBecause ${cause}`;
      const x = Number(box.getAttribute("x")) + 5, room = box.getAttribute("width") - 8;
      const label = [`${number} · ${size}`, `${number}`].find((text) => text.length * 7 <= room);
      if (label) add(svg, "text", { x, y: lane + 15, class: "number" }, label);
    });
    if (hasCurve) this.drawCurve(svg);
  }

  // A generation's points, cut off at the edges of the view.
  clip(points) {
    const [from, to] = this.view, kept = [];
    points.forEach(([time, step], place) => {
      const [before, earlier] = points[place - 1] ?? [time, step];
      for (const edge of [from, to]) {
        if (before < edge && edge < time) kept.push([edge, earlier + ((step - earlier) * (edge - before)) / (time - before)]);
      }
      if (from <= time && time <= to) kept.push([time, step]);
    });
    return kept;
  }

  drawCurve(svg) {
    const lines = this.data.steps.map((points) => this.clip(points)).filter((line) => line.length);
    const saved = this.data.checkpoints.filter(([time]) => this.view[0] <= time && time <= this.view[1]);
    const values = [...lines.flat(), ...saved].map((point) => point[1]);
    add(svg, "text", { x: 0, y: AXIS + CURVE / 2 }, "Step");
    if (!values.length) return;
    const low = values.length === 1 ? 0 : Math.floor(values.reduce((a, b) => Math.min(a, b)));
    const high = Math.max(Math.ceil(values.reduce((a, b) => Math.max(a, b))), low + 1);
    const y = (step) => AXIS + 6 + ((high - step) / (high - low)) * (CURVE - 16);
    for (const step of [low, high]) {
      add(svg, "text", { x: this.left - 8, y: y(step) + 4, "text-anchor": "end" }, step.toLocaleString("en"));
    }
    const path = (points) => `M${points.map(([time, step]) => `${this.x(time).toFixed(1)} ${y(step).toFixed(1)}`).join("L")}`;
    add(svg, "path", { d: lines.map(path).join(""), class: "curve" });
    let last = -Infinity;
    for (const [time, step, where] of saved) {
      if (this.x(time) - last < 14) continue;
      last = this.x(time);
      this.mark(svg, time, y(step), "checkpoint", `checkpoint of step ${step}\n${where}`);
    }
  }

  // Each row's name as lines, the height of its first line, and that of its bars.
  layOutRows() {
    const letters = Math.max(Math.floor(this.width / LETTER), 2);
    // The rest of the name, or as much as fits up to a separator, or as much as fits.
    const line = new RegExp(`.{1,${letters}}$|.{1,${letters - 1}}[-_.]|.{1,${letters}}`, "gu");
    let bottom = 0;
    const places = this.data.rows.map((row) => {
      const lines = this.namesAbove ? row.name.match(line) ?? [] : [row.name];
      const top = bottom;
      bottom += ROW + (this.namesAbove ? lines.length * NAME_LINE : 0);
      return { row, lines, baseline: top + 13, y: bottom - ROW / 2 };
    });
    return { places, bottom };
  }

  drawRows() {
    const { places, bottom } = this.layOutRows();
    const svg = this.canvas(this.rows, bottom);
    this.backdrop(svg, 0, bottom);
    for (const { row, y } of places) {
      for (const span of row.present) this.box(svg, span, y - 1, 2, "present");
      for (const span of row.member) {
        const box = this.box(svg, span, y - 5, 10, "member");
        if (box) box.tip = row.names;
      }
    }
    this.pauses(svg, 0, bottom);
    for (const { row, lines, baseline, y } of places) {
      lines.forEach((line, at) => {
        add(svg, "text", { x: 0, y: baseline + at * NAME_LINE, class: "name" }, line).tip = row.names;
      });
      for (const [time, kind, text] of row.marks) this.mark(svg, time, y, kind, text);
    }
  }

  hover(event) {
    tip.hidden = !event.target.tip;
    if (tip.hidden) return;
    tip.textContent = event.target.tip;
    tip.style.left = "0";
    tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${event.clientY + 16}px`;
  }

  press(down) {
    if (down.button || !down.target.closest("svg")) return;
    const edge = this.top.getBoundingClientRect().left;
    const place = (event) => Math.min(Math.max(event.clientX - edge, this.left), this.right);
    const ends = (event) => [place(down), place(event)].sort((a, b) => a - b);
    const shades = [this.top, this.rows].map((part) => add(part.firstChild, "rect", { height: "100%", class: "choice" }));
    const dragging = new AbortController(), until = { signal: dragging.signal };
    const stop = () => {
      dragging.abort();
      for (const shade of shades) shade.remove();
    };
    addEventListener("pointermove", (event) => {
      const [x, end] = ends(event);
      for (const shade of shades) {
        shade.setAttribute("x", x);
        shade.setAttribute("width", end - x);
      }
    }, until);
    addEventListener("pointercancel", stop, until);
    addEventListener("pointerup", (event) => {
      stop();
      const [from, to] = this.view, [x, end] = ends(event);
      const time = (at) => from + ((at - this.left) / (this.right - this.left)) * (to - from);
      if (end - x > 4) this.show([time(x), Math.max(time(end), time(x) + 0.05)]);
      else if (down.target.anchor) location.hash = down.target.anchor;
    }, until);
  }
}

for (const section of document.querySelectorAll(".timeline")) new Timeline(section);
