// Polls status.json and draws it. Names come from the network, so all text goes in by textContent.

import { Mesh } from "./mesh.js";

const POLL_MS = 1000;
const FETCH_TIMEOUT_MS = 10000;
const LIVE = ["waiting", "running", "restarting"];
const OUTCOMES = ["finished", "failed", "stopped"];
const OPEN_AT_FIRST = 3;
const NODES_PER_PAGE = 64;
const RANKS_PER_PAGE = 1024;
const LISTED = 24;
// In seconds. A shorter pause between two generations has no row of its own, as in `status`.
const SHORTEST_OUTAGE = 1;
// Nodes that went for one reason within so many seconds share a row, and its time.
const GONE_TOGETHER = 1;
// Steps of the golden angle never repeat a hue, and keep neighbours far apart.
const FIRST_HUE = 255;
const HUE_STEP = 137.508;

const panels = new Map();
const drawn = new WeakMap();
// How far the daemon's clock is ahead of ours, in seconds.
let skew = 0;

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const isMember = (node) => node.first_rank !== null;
const nnodes = (job) => job.node_counts.join(",") || `${job.min_nodes}:${job.max_nodes}`;
const stateOf = (node) => (node.slow ? "slow" : node.state);
const now = () => Date.now() / 1000 + skew;
const span = (first, size) => (size > 1 ? `${first}–${first + size - 1}` : `${first}`);

function element(tag, className = "", content = []) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (Array.isArray(content)) made.append(...content.filter(Boolean));
  else made.textContent = content;
  return made;
}

// A browser wraps a long name at its hyphens. This lets it do so at the other separators too.
function named(tag, name) {
  const parts = name.split(/(?<=[_./])/);
  return element(tag, "name", parts.flatMap((part, at) => [at > 0 && element("wbr"), part]));
}

function titled(made, title) {
  made.title = title;
  return made;
}

function badge(state) {
  const made = element("span", "state", state);
  made.dataset.state = state;
  return made;
}

function heading(text, ...controls) {
  return element("div", "bar", [element("h3", "", text), ...controls]);
}

function button(label, pressed, onClick) {
  const made = element("button", "", label);
  made.ariaPressed = pressed;
  made.addEventListener("click", () => {
    const { parentElement: parent } = made;
    const index = [...parent.children].indexOf(made);
    onClick();
    // The click has redrawn this button, which would cost the keyboard its place.
    parent.children[index]?.focus({ preventScroll: true });
  });
  return made;
}

function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

function say(target, text) {
  setText(target, text);
  target.hidden = !text;
}

// Leaves `target` alone unless its inputs changed, which keeps the reader's selection and scroll.
function draw(target, inputs, children) {
  const key = JSON.stringify(inputs);
  if (drawn.get(target) === key) return;
  drawn.set(target, key);
  target.replaceChildren(...children().filter(Boolean));
}

function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor(whole / 3600) % 24} h`;
}

// What `job.steps` reports: each a label and a value, or nothing where there is none yet.
function figuresOf({ step, step_time: time, snapshot_step: kept, snapshot_age: age, goodput }) {
  const brief = time < 0.9995 ? `${+(time * 1000).toPrecision(3)} ms` : `${+time.toPrecision(3)} s`;
  return [
    ["step", number(step)],
    time > 0 && ["step time", brief],
    age !== null && ["snapshot", `${duration(age)} ago, at step ${number(kept)}`],
    ["goodput", `${(100 * goodput).toFixed(1)}%`],
  ].filter(Boolean);
}

function moment(milliseconds) {
  return new Date(milliseconds).toLocaleString(undefined, {
    month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit",
    hourCycle: "h23",
  });
}

// The members in rank order, with a stand-in for ranks whose node has gone.
function membersOf(job, worldSize) {
  const members = [];
  let next = 0;
  const fillTo = (rank) => {
    if (rank <= next) return;
    members.push({ name: "no node", state: "vacant", first_rank: next, workers: rank - next });
  };
  for (const node of job.nodes.filter(isMember)) {
    fillTo(node.first_rank);
    members.push(node);
    next = node.first_rank + node.workers;
  }
  if (members.length) fillTo(worldSize);
  return members;
}

function matches(node, query) {
  const offset = /^\d+$/.test(query) && isMember(node) ? Number(query) - node.first_rank : -1;
  if (offset >= 0 && offset < node.workers) return true;
  if (/^\d+$/.test(query)) return false;
  return `${node.name} ${node.address ?? ""} ${node.state} ${stateOf(node)}`.toLowerCase().includes(query);
}

// A job's nodes: the mesh a page at a time, and then those that have something to explain.
class Nodes {
  page = 0;
  chosenAxis = null;

  constructor() {
    this.axes = element("div", "axes");
    this.find = element("input");
    this.find.type = "search";
    this.find.placeholder = this.find.ariaLabel = "Find a node or rank";
    this.pages = element("div", "pages");
    this.grid = element("div", "grid");
    this.readout = element("p", "readout");
    this.others = element("div", "others");
    const bar = heading("Mesh", this.axes, this.find);
    this.root = element("section", "", [bar, this.pages, this.grid, this.readout, this.others]);

    this.find.addEventListener("input", () => this.change({ page: 0 }));
    this.grid.addEventListener("pointerover", ({ target }) => this.point(target.closest(".rank")));
    this.grid.addEventListener("pointerleave", ({ pointerType }) => {
      if (pointerType !== "touch") this.point(null);
    });
  }

  change(choices) {
    Object.assign(this, choices);
    this.update(this.job);
  }

  update(job) {
    this.job = job;
    this.root.hidden = !job.nodes.length;
    const current = job.generations.at(-1);
    const mesh = new Mesh(current?.mesh ?? "");
    const axis = mesh.axes.includes(this.chosenAxis) ? this.chosenAxis : mesh.fastestAxis;
    const query = this.find.value.trim().toLowerCase();
    const all = current ? membersOf(job, current.world_size) : [];
    const members = all.filter((node) => matches(node, query));

    draw(this.axes, [mesh, axis], () => [
      element("span", "dim", "colour groups of"),
      ...mesh.axes.map((each) =>
        button(`${each}=${mesh.sizes[each]}`, each === axis, () =>
          this.change({ chosenAxis: each }),
        ),
      ),
    ]);
    this.axes.hidden = !all.length;
    this.readout.hidden = !all.length;

    const widest = job.nodes.reduce((most, node) => Math.max(most, node.workers), 1);
    const shown = this.paginate(members, Math.min(NODES_PER_PAGE, Math.ceil(RANKS_PER_PAGE / widest)));
    const digits = String((current?.world_size ?? 1) - 1).length;
    this.grid.style.setProperty("--columns", Math.min(widest, 4));
    this.grid.style.setProperty("--digits", Math.max(digits, 2));
    this.grid.style.setProperty("--letters", Math.max(0, ...shown.map((node) => node.name.length)));

    let absence = "No node of the mesh matches.";
    if (!all.length) absence = current ? "No node is a member." : "No generation has started yet.";
    draw(this.grid, [mesh, axis, shown, absence], () => {
      this.hint = `Point at a rank for its coordinates and its ${axis} group.`;
      this.point(null);
      if (!shown.length) return [element("p", "dim", absence)];
      return shown.map((node) => card(node, mesh, axis));
    });

    const others = job.nodes.filter((node) => stateOf(node) !== "member" && matches(node, query));
    draw(this.others, others, () => explanations(others));
  }

  paginate(members, size) {
    const pages = [];
    for (let at = 0; at < members.length; at += size) pages.push(members.slice(at, at + size));
    this.page = Math.max(0, Math.min(this.page, pages.length - 1));
    const labels = pages.map((page) => ({
      ranks: `${page[0].first_rank}–${page.at(-1).first_rank + page.at(-1).workers - 1}`,
      attention: page.some((node) => !["member", "finished"].includes(stateOf(node))),
    }));
    this.pages.hidden = pages.length < 2;
    draw(this.pages, [labels, this.page, members.length], () => {
      if (pages.length < 2) return [];
      const tiles = labels.map(({ ranks, attention }, page) => {
        const tile = button("", page === this.page, () => this.change({ page }));
        tile.classList.toggle("attention", attention);
        return titled(tile, `ranks ${ranks}`);
      });
      const nodes = `${pages[this.page].length} of ${count(members.length, "node")}`;
      return [...tiles, element("p", "dim", `Showing ranks ${labels[this.page].ranks}: ${nodes}`)];
    });
    return pages[this.page] ?? [];
  }

  point(cell) {
    for (const peer of this.grid.querySelectorAll(".peer")) peer.classList.remove("peer");
    setText(this.readout, cell ? cell.title : this.hint);
    this.readout.classList.toggle("dim", !cell);
    if (!cell) return;
    for (const peer of this.grid.querySelectorAll(`[data-group="${cell.dataset.group}"]`)) {
      peer.classList.add("peer");
    }
  }
}

function card(node, mesh, axis) {
  const ranks = element("div", "ranks");
  if (node.state === "vacant") ranks.append(element("span", "", span(node.first_rank, node.workers)));
  else for (let at = 0; at < node.workers; at++) ranks.append(cell(node.first_rank + at, mesh, axis));
  const about = [node.name, node.address, node.reason].filter(Boolean).join("\n");
  const name = titled(named("span", node.name), about);
  const state = !["member", "vacant"].includes(stateOf(node)) && badge(stateOf(node));
  const made = element("div", "node", [element("div", "label", [name, state]), ranks]);
  made.dataset.state = stateOf(node);
  return made;
}

function cell(rank, mesh, axis) {
  const at = mesh.coordinates(rank);
  const group = mesh.group(axis, rank);
  const made = element("span", "rank", rank);
  made.dataset.group = group;
  made.style.setProperty("--hue", (FIRST_HUE + group * HUE_STEP) % 360);
  return titled(made, `rank ${rank}: ${mesh.axes.map((each) => `${each}=${at[each]}`).join(" ")}`);
}

// One row for all the nodes that share a state and a reason. Spares go last: they need no attention.
function explanations(nodes) {
  const groups = new Map();
  for (const node of nodes.toSorted((a, b) => (a.state === "spare") - (b.state === "spare"))) {
    const key = `${node.state} ${node.reason}`;
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(node);
  }
  const more = (left) => left > 0 && element("span", "dim more", `and ${number(left)} more`);
  const all = [...groups.values()];
  const rows = all.slice(0, LISTED).map((group) => {
    const names = group.slice(0, LISTED).map((node) =>
      titled(named("span", node.name), `${node.address}, ${count(node.workers, "worker")}`),
    );
    const reason = group[0].reason && element("span", "dim reason", group[0].reason);
    const text = element("div", "", [...names, more(group.length - LISTED), reason]);
    return element("div", "other", [badge(stateOf(group[0])), text]);
  });
  return [...rows, more(all.slice(LISTED).flat().length)];
}

// The nodes that have gone, newest first.
function departures(all) {
  if (!all.length) return [];
  const groups = [];
  for (const gone of all) {
    const first = groups.at(-1)?.[0];
    const isAlike = first?.state === gone.state && first.reason === gone.reason;
    if (isAlike && gone.time - first.time < GONE_TOGETHER) groups.at(-1).push(gone);
    else groups.push([gone]);
  }
  const rows = groups.reverse().map((group) => {
    const { state, reason, time } = group[0];
    const names = group.map((gone) => named("span", gone.node));
    const about = [element("span", "dim reason", reason), element("time", "dim", moment(time * 1000))];
    return element("div", "gone", [badge(state), element("div", "", [...names, ...about])]);
  });
  return [heading("Nodes that have gone"), element("div", "departures", rows)];
}

// The workers' errors, newest first. A generation whose traceback was not kept joins the last like it.
function errors(generations, openNewest) {
  const groups = [];
  for (const { number, error, traceback } of generations.toReversed()) {
    const alike = !traceback && groups.findLast((group) => group.error === error);
    if (alike) alike.numbers.unshift(number);
    else groups.push({ error, traceback, numbers: [number] });
  }
  const rows = groups.map(({ error, traceback, numbers }, at) => {
    const where = `in generation${numbers.length > 1 ? "s" : ""} ${numbers.join(", ")}`;
    const line = [element("code", "error", error), " ", element("span", "dim", where)];
    if (!traceback) return element("p", "failure", line);
    const made = element("details", "failure", [element("summary", "", line), element("pre", "", traceback)]);
    made.open = openNewest && at === 0;
    return made;
  });
  return rows.length ? [heading("Errors"), ...rows] : [];
}

// A job's past, in order: each generation, and the time after it if that has anything to tell.
// A period has no `end` while it lasts, or if an earlier version did not record it.
function periodsOf({ generations, state }) {
  return generations.flatMap((generation, at) => {
    const { started, ended, end_reason: reason } = generation;
    const next = generations[at + 1];
    const lasts = !next && ended === null && state === "running";
    const period = { generation, start: started, end: ended ?? next?.started, lasts };
    if (ended === null) return [period];
    if (next && next.started - ended < SHORTEST_OUTAGE && next.reason === reason) return [period];
    const isOver = !next && OUTCOMES.includes(state);
    const after = { label: isOver ? state : "outage", reason, start: ended, end: next?.started };
    return [period, { ...after, lasts: !next && LIVE.includes(state) }];
  });
}

// A job's generations: as bars, with time across and workers up, and as a list, newest first.
class Timeline {
  constructor() {
    this.chart = element("div", "chart");
    this.list = element("ol", "generations");
    this.root = element("section", "", [heading("Generations"), this.chart, this.list]);
  }

  update(job) {
    const periods = periodsOf(job);
    this.root.hidden = !periods.length;
    this.current = periods.find((period) => period.lasts);
    const tallest = Math.max(...job.generations.map((each) => each.world_size));
    const measured = periods.filter((period) => period.generation || period.end || period.lasts);
    draw(this.chart, periods, () => measured.map((period) => column(period, tallest)));
    draw(this.list, periods, () => periods.map(entry).reverse());
    this.tick();
  }

  tick() {
    if (!this.current) return;
    const age = now() - this.current.start;
    setText(this.list.querySelector(".lasted"), `${duration(age)} so far`);
    this.chart.lastChild.style.flexGrow = Math.max(age, 1);
  }
}

function column({ generation, start, end, lasts }, tallest) {
  const made = element("span");
  made.style.flexGrow = Math.max(end - start || 0, 1);
  if (!generation) {
    made.className = "outage";
    return titled(made, "outage");
  }
  made.classList.toggle("current", lasts);
  made.style.height = `${(100 * generation.world_size) / tallest}%`;
  return titled(made, `generation ${generation.number}: ${count(generation.world_size, "worker")}`);
}

function entry({ generation, label, reason, start, end }) {
  const lasted = element("span", "lasted", end ? duration(end - start) : "");
  if (!generation) {
    const detail = element("span", "dim detail", [moment(start * 1000), reason && ` · ${reason}`]);
    return element("li", "after", [element("b"), badge(label), lasted, detail]);
  }
  const size = `${count(generation.nodes, "node")}, ${new Mesh(generation.mesh)}`;
  return element("li", "", [
    element("b", "", generation.number),
    element("span", "cause", generation.reason || "the job started"),
    lasted,
    element("span", "dim detail", `${moment(start * 1000)} · ${size}`),
  ]);
}

// One job. Only its summary is drawn until it is opened.
class Panel {
  constructor(open) {
    this.summary = element("summary", "row");
    this.figures = element("span", "figures");
    this.departures = element("section");
    this.errors = element("section");
    this.facts = element("p", "dim facts");
    this.root = element("details", "job", [this.summary]);
    this.root.open = open;
    this.root.addEventListener("toggle", () => this.update(this.job));
  }

  update(job) {
    this.job = job;
    const current = job.generations.at(-1);
    const fields = [
      ["generation", current?.number ?? "–", ""],
      ["nodes", job.nodes.filter(isMember).length, `of ${nnodes(job)}`],
      ["spares", job.nodes.filter((node) => node.state === "spare").length, ""],
      ["mesh", current ? String(new Mesh(current.mesh)) : job.mesh_spec, ""],
      ["restarts", job.restart_count, `(${job.restarts_spent}/${job.max_restarts} spent)`],
    ];
    draw(this.summary, [job.state, job.reason, job.error, fields], () => [
      named("h2", job.name),
      badge(job.state),
      ...fields.map(([label, value, note]) => {
        const field = element("span", "field", [
          element("span", "", value),
          note && element("span", "dim", ` ${note}`),
        ]);
        field.dataset.label = label;
        return field;
      }),
      this.figures,
      job.reason && element("span", "dim reason", job.reason),
      job.error && element("code", "error", job.error),
    ]);
    // Apart from the rest, since they change with every poll.
    const figures = job.training ? figuresOf(job.training) : [];
    this.figures.hidden = !figures.length;
    draw(this.figures, figures, () =>
      figures.map(([label, value]) => element("span", "", [element("span", "dim", `${label} `), value])),
    );
    if (!this.root.open) return;

    if (!this.nodes) {
      this.nodes = new Nodes();
      this.timeline = new Timeline();
      const news = element("div", "news", [this.nodes.root, this.departures, this.errors]);
      this.root.append(element("div", "body", [news, this.timeline.root, this.facts]));
    }
    this.nodes.update(job);
    this.timeline.update(job);
    draw(this.departures, job.departures, () => departures(job.departures));
    const failed = job.generations.filter((each) => each.error || each.traceback);
    // Not for a change of the job's state, which would close what the reader has opened.
    const errorsKey = failed.map(({ number, error, traceback }) => [number, error, traceback]);
    draw(this.errors, errorsKey, () => errors(failed, job.state === "failed"));
    const workers = current && count(current.world_size, "worker");
    const facts = [workers, job.mesh_spec && `--mesh ${job.mesh_spec}`, job.run && `run ${job.run}`];
    setText(this.facts, facts.filter(Boolean).join(" · "));
  }
}

function showJobs(jobs) {
  const names = new Set(jobs.map((job) => job.name));
  for (const [name, panel] of panels) {
    if (names.has(name)) continue;
    panel.root.remove();
    panels.delete(name);
  }
  const isLive = (job) => LIVE.includes(job.state);
  const few = jobs.filter(isLive).length <= OPEN_AT_FIRST;
  let next = byId("jobs").firstChild;
  for (const job of jobs) {
    if (!panels.has(job.name)) {
      panels.set(job.name, new Panel(jobs.length === 1 || (few && isLive(job))));
    }
    const panel = panels.get(job.name);
    panel.update(job);
    if (panel.root === next) next = next.nextSibling;
    else byId("jobs").insertBefore(panel.root, next);
  }
  const totals = new Map();
  for (const { state } of jobs) totals.set(state, (totals.get(state) ?? 0) + 1);
  setText(byId("totals"), [...totals].map(([state, total]) => `${total} ${state}`).join(" · "));
}

function filterJobs(standby) {
  const query = byId("filter").value.trim().toLowerCase();
  for (const { root, job } of panels.values()) {
    root.hidden = !`${job.name} ${job.state}`.toLowerCase().includes(query);
  }
  const any = [...panels.values()].some(({ root }) => !root.hidden);
  let absence = "There are no jobs. One appears when its first launcher joins.";
  if (panels.size) absence = "No job matches.";
  byId("columns").hidden = !any;
  say(byId("empty"), any || standby ? "" : absence);
}

function showLink(state, notice) {
  setText(byId("link"), state);
  byId("link").dataset.state = document.body.dataset.link = state;
  say(byId("notice"), notice);
}

let tag = null;
let standby = "";
let heard = null;

async function refresh() {
  const response = await fetch(new URL("status.json", location.href), {
    // With this, a refused token gets an answer in place of the browser's dialog.
    headers: { "X-Requested-With": "fetch", ...(tag && { "If-None-Match": tag }) },
    signal: AbortSignal.timeout(FETCH_TIMEOUT_MS),
  });
  const ahead = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  const text = await response.text();
  if (!response.ok && response.status !== 304) {
    throw Object.assign(new Error(`HTTP ${response.status}`), { status: response.status });
  }
  // The header has only whole seconds, so small differences are noise.
  if (Math.abs(ahead - skew) > 2) skew = ahead;
  if (response.ok) {
    const status = JSON.parse(text);
    standby = status.standby;
    showJobs(status.jobs);
    filterJobs(standby);
    tag = response.headers.get("ETag");
  }
  for (const panel of panels.values()) panel.timeline?.tick();
}

// The link's state after a poll that failed, and what to tell the reader.
function diagnose({ status, message }) {
  if (status === 401) return ["refused", "The token was refused. Reload the page, and give the daemon's token as the password."];
  if (status === 403) return ["refused", `The request was refused (${message}). Reload the page to see why.`];
  if (status === 500) return ["failing", `The daemon failed to answer (${message}), and its log says why.`];
  return ["unreachable", `The daemon is unreachable (${message}). Trying again.`];
}

async function poll() {
  try {
    // A tab that nobody sees costs the daemon nothing.
    if (document.hidden && heard) return;
    await refresh();
    heard = Date.now();
    if (standby) showLink("standby", `This replica is a standby, and has no jobs: ${standby}`);
    else showLink("live", "");
  } catch (error) {
    const [state, problem] = diagnose(error);
    showLink(state, heard ? `${problem} Below is what it said at ${moment(heard)}.` : problem);
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("filter").addEventListener("input", () => filterJobs(standby));
poll();
