"use strict";
// The spans, their lanes and their totals. Times are microseconds from the first start.

const data = JSON.parse(document.getElementById("data").textContent);
const KINDS = ["model", "tool", "http", "process", "step", "io", "wait", "approval", "section"];

const spans = data.rows
  .map((row) => {
    const [name, kind, branch, status, detail] = row.slice(0, 5).map((place) => data.texts[place]);
    const [start, duration, attempt, tokens, cost] = row.slice(5);
    const look = kind === "program" ? "section" : KINDS.includes(kind) ? kind : "step";
    const end = start + duration;
    return {
      name, kind, look, branch, status, detail, start, end, duration, attempt, tokens, cost,
      left: start, right: end, line: 0, matches: true,
    };
  })
  .sort((a, b) => a.start - b.start || b.end - a.end);

const isGroup = (span) => span.look === "section";
const isWait = (span) => span.look === "wait" || span.look === "approval";
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const finish = spans.reduce((latest, span) => Math.max(latest, span.end), 0);

/** How many of the sorted `items` come before the first for which `isPast` holds. */
function bisect(items, isPast) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(items[middle])) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** The stretches of time that any of `some` covers. */
function covered(some) {
  const stretches = [];
  for (const { start, end } of some) {
    const last = stretches.at(-1);
    if (last && start <= last.end) last.end = Math.max(last.end, end);
    else stretches.push({ start, end });
  }
  return stretches;
}

const lengthOf = (stretches) => sum(stretches, ({ start, end }) => end - start);
const work = covered(spans.filter((span) => !isWait(span) && !isGroup(span)));
const waited = lengthOf(covered(spans.filter((span) => !isGroup(span)))) - lengthOf(work);

function compareBranches(a, b) {
  for (let level = 0; level < Math.min(a.length, b.length); level++) {
    if (a[level] !== b[level]) return a[level] - b[level] || (a[level] < b[level] ? -1 : 1);
  }
  return a.length - b.length;
}

/** A lane for each branch. Spans that overlap take separate lines of it, so each line is sorted. */
function layOut() {
  const byBranch = new Map();
  for (const span of spans) {
    if (!byBranch.has(span.branch)) {
      byBranch.set(span.branch, { branch: span.branch, path: span.branch ? span.branch.split(".") : [], lines: [] });
    }
    const { lines } = byBranch.get(span.branch);
    // Looking at every line would be quadratic in a lane where thousands run at once.
    const free = lines.slice(0, 256).find((line) => line.at(-1).end <= span.start);
    if (free) free.push(span);
    else lines.push([span]);
  }
  const lanes = [...byBranch.values()].sort((a, b) => compareBranches(a.path, b.path));
  const lines = lanes.flatMap((lane, index) =>
    lane.lines.map((spans, depth) => ({ spans, lane, shaded: index % 2 === 1, first: depth === 0 })),
  );
  lines.forEach((line, index) => line.spans.forEach((span) => (span.line = index)));
  return lines;
}

const lines = layOut();

/** Gaps that would squeeze the work out of sight, such as a night spent waiting for an approval. */
function longGaps() {
  const busy = lengthOf(work);
  const edges = [{ end: 0 }, ...work, { start: finish }];
  const gaps = edges.slice(1).map((next, index) => ({ start: edges[index].end, end: next.start }));
  const long = gaps.filter(({ start, end }) => busy > 0 && end - start > Math.max(busy / 2, 1e6));
  return long.map((gap) => ({ ...gap, width: busy / Math.max(7, long.length) }));
}

const gaps = longGaps();

/** Maps time to position, piece by piece: evenly, except that each of `folded` takes only its `width`. */
class Scale {
  constructor(folded) {
    this.pieces = [];
    this.width = 0;
    let time = 0;
    for (const gap of folded) {
      this.#add(time, gap.start, gap.start - time, false);
      this.#add(gap.start, gap.end, gap.width, true);
      time = gap.end;
    }
    const end = Math.max(finish, 1);
    this.#add(time, end, end - time, false);
  }

  #add(start, end, width, folded) {
    if (end > start) this.pieces.push({ start, end, left: this.width, right: (this.width += width), folded });
  }

  at(time) {
    const piece = this.pieces[bisect(this.pieces, ({ end }) => end >= time)];
    return piece.left + ((time - piece.start) * (piece.right - piece.left)) / (piece.end - piece.start);
  }
}

function formatDuration(micros) {
  const seconds = micros / 1e6;
  if (micros < 1e3) return micros ? `${Math.round(micros)} µs` : "0";
  if (seconds < 1) return `${+(micros / 1e3).toPrecision(3)} ms`;
  if (seconds < 60) return `${+seconds.toPrecision(3)} s`;
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const whole = Math.round(seconds);
  const largest = units.findIndex(([size]) => whole >= size);
  const [[big, bigName], [small, smallName]] = units.slice(largest);
  const rest = Math.floor((whole % big) / small);
  return `${Math.floor(whole / big)} ${bigName}${rest ? ` ${rest} ${smallName}` : ""}`;
}

/** A time from the start, as a clock would show it, fine enough to tell apart two that are `step` apart. */
function formatOffset(micros, step = 1e3) {
  const decimals = Math.min(6, Math.max(0, Math.ceil(6 - Math.log10(step) - 1e-9)));
  const [whole, fraction] = (micros / 1e6).toFixed(decimals).split(".");
  const tail = fraction ? `.${fraction}` : "";
  if (whole < 60) return `${whole}${tail} s`;
  const two = (number) => String(Math.floor(number) % 60).padStart(2, "0");
  const minutes = whole < 3600 ? Math.floor(whole / 60) : `${Math.floor(whole / 3600)}:${two(whole / 60)}`;
  return `${minutes}:${two(whole)}${tail}`;
}

const formatCount = (count) => count.toLocaleString("en-US");
const formatCost = (cost) => (cost === null ? "unknown" : `$${cost.toFixed(cost >= 1 ? 2 : 4)}`);
const formatBranch = (branch) => branch || "main";
const formatStatus = (span) => span.status + (span.attempt > 1 ? `, retry ${span.attempt - 1}` : "");
