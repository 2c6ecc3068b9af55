
// The lanes, on a canvas. A frame paints at most one span for each pixel of each line in sight.

const [GUTTER, MARGIN, AXIS, LINE, BAR] = [92, 18, 26, 24, 18];
const TICKS = [
  ...[1, 1e1, 1e2, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]),
  ...[1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200].map((seconds) => seconds * 1e6),
];

class Chart {
  chosen = null;
  #pending = false;

  constructor(box, canvas, extent) {
    Object.assign(this, { box, canvas, extent, pen: canvas.getContext("2d") });
    box.style.height = `${AXIS + Math.max(lines.length, 2) * LINE + 6}px`;
    this.fold(true);
    new ResizeObserver(() => this.resize()).observe(box);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.resize());
    box.addEventListener("scroll", () => this.refresh());
    this.resize();
  }

  resize() {
    const { box, canvas } = this;
    [this.width, this.height] = [box.clientWidth, box.clientHeight];
    [canvas.width, canvas.height] = [this.width * devicePixelRatio, this.height * devicePixelRatio];
    Object.assign(canvas.style, { width: `${this.width}px`, height: `${this.height}px` });
    this.extent.style.height = `${Math.max(0, AXIS + lines.length * LINE - this.height)}px`;
    const style = getComputedStyle(box);
    const names = [...KINDS, "paper", "shade", "line", "ink", "faint", "failed", "on-bar"];
    this.colors = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
    this.draw();
  }

  fold(folded) {
    this.scale = new Scale(folded ? gaps : []);
    for (const span of spans) [span.left, span.right] = [this.scale.at(span.start), this.scale.at(span.end)];
    this.fit();
  }

  fit() {
    this.show(0, this.scale.width);
  }

  show(left, reach) {
    this.reach = Math.min(Math.max(reach, 10), this.scale.width);
    this.left = Math.min(Math.max(left, 0), this.scale.width - this.reach);
    this.refresh();
  }

  get density() {
    return Math.max(1, this.width - GUTTER - MARGIN) / this.reach;
  }

  x(position) {
    return GUTTER + (position - this.left) * this.density;
  }

  position(x) {
    return this.left + (x - GUTTER) / this.density;
  }

  pan(pixels) {
    this.show(this.left + pixels / this.density, this.reach);
  }

  zoom(factor, x = (GUTTER + this.width) / 2) {
    const pivot = this.position(x);
    const reach = Math.max(10, this.reach * factor);
    this.show(pivot - ((pivot - this.left) * reach) / this.reach, reach);
  }

  /** Bring a span into sight, zooming in if it is too thin to see or if `close` is asked for. */
  reveal(span, close) {
    const width = span.right - span.left;
    const reach = close ? width * 1.3 : width * this.density < 1 && width ? width * 30 : this.reach;
    if (reach !== this.reach || span.right < this.left || span.left > this.left + reach) {
      this.show((span.left + span.right - reach) / 2, reach);
    }
    const top = span.line * LINE - this.box.scrollTop;
    if (top < 0 || top > this.height - AXIS - LINE) this.box.scrollTop += top - this.height / 3;
  }

  spanAt(x, y) {
    const line = y > AXIS && x > GUTTER - 3 && lines[Math.floor((y - AXIS + this.box.scrollTop) / LINE)];
    if (!line) return null;
    const from = (slack) => line.spans[bisect(line.spans, ({ right }) => right >= this.position(x - slack))];
    return [0, 3].map(from).find((span, loose) => span && this.x(span.left) <= x + 3 * loose) ?? null;
  }

  refresh() {
    if (this.#pending) return;
    this.#pending = true;
    requestAnimationFrame(() => {
      this.#pending = false;
      this.draw();
    });
  }

  draw() {
    const { pen } = this;
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.font = "12px system-ui, sans-serif";
    pen.textBaseline = "middle";
    this.#fill("paper", 0, 0, this.width, this.height);
    const first = Math.floor(this.box.scrollTop / LINE);
    const seen = lines.slice(first, first + Math.ceil(this.height / LINE));
    const top = (index) => AXIS + (first + index) * LINE - this.box.scrollTop;
    const ticks = this.#ticks();
    seen.forEach((line, index) => line.shaded && this.#fill("shade", 0, top(index), this.width, LINE));
    for (const { x } of ticks) this.#fill("line", Math.round(x), 0, 1, this.height);
    seen.forEach((line, index) => this.#drawLine(line, top(index), line.first || index === 0));
    this.#drawAxis(ticks);
  }

  #ticks() {
    const least = 110 / this.density;
    const step = TICKS.find((size) => size >= least) ?? Math.ceil(least / 864e8) * 864e8;
    const ticks = [];
    for (const piece of this.scale.pieces.filter(({ folded }) => !folded)) {
      const shift = piece.start - piece.left;
      const last = Math.min(piece.right, this.left + this.reach) + shift;
      for (let time = Math.ceil((Math.max(piece.left, this.left) + shift) / step) * step; time <= last; time += step) {
        ticks.push({ x: this.x(time - shift), label: formatOffset(time, step) });
      }
    }
    return ticks;
  }

  #drawAxis(ticks) {
    this.#fill("paper", 0, 0, this.width, AXIS);
    this.#fill("line", 0, AXIS - 1, this.width, 1);
    let free = 0;
    for (const { x, label } of ticks) {
      this.#fill("line", Math.round(x), AXIS - 7, 1, 7);
      const end = x + 4 + this.pen.measureText(label).width;
      if (x < free || end > this.width) continue;
      this.#write(label, "faint", x + 4, AXIS / 2, Infinity);
      free = end;
    }
    for (const piece of this.scale.pieces.filter(({ folded }) => folded)) {
      const [left, right] = [Math.max(GUTTER, this.x(piece.left)), Math.min(this.width, this.x(piece.right))];
      if (right <= left) continue;
      this.#fill("paper", left - 1, 0, right - left + 1, AXIS - 1);
      this.#fill("wait", left, 4, right - left, BAR);
      this.#write(`⋯ ${formatDuration(piece.end - piece.start)}`, "ink", left + 6, AXIS / 2, right - left - 8);
      for (let y = AXIS; y < this.height; y += 6) for (const x of [left, right]) this.#fill("faint", Math.round(x), y, 1, 2);
    }
  }

  #drawLine({ spans, lane }, top, labelled) {
    if (labelled) this.#write(lane.branch ? `↳ ${lane.branch}` : "main", "faint", MARGIN, top + LINE / 2, GUTTER - MARGIN - 6);
    const last = this.position(this.width);
    let index = bisect(spans, ({ right }) => right >= this.left);
    const picked = [];
    while (index < spans.length && spans[index].left <= last) {
      // Of the spans that end within one pixel, draw the one that matters most.
      const edge = this.position(this.x(spans[index].left) + 1);
      const next = Math.max(index + 1, bisect(spans, ({ right }) => right > edge));
      let best = spans[index];
      for (index++; index < next; index++) if (this.#weight(spans[index]) > this.#weight(best)) best = spans[index];
      picked.push(best);
    }
    picked.sort((a, b) => this.#weight(a) - this.#weight(b)); // So that no neighbour paints over a failure.
    for (const span of picked) this.#drawSpan(span, top + (LINE - BAR) / 2);
  }

  #weight(span) {
    return 4 * (span === this.chosen) + 2 * span.matches + (span.status === "failed");
  }

  #drawSpan(span, top) {
    const { pen } = this;
    const left = Math.max(GUTTER, this.x(span.left));
    const full = Math.min(this.width, this.x(span.right)) - left;
    const width = full > 4 ? full - 1 : Math.max(full, 2);
    const failed = span.status === "failed";
    const hollow = span.status === "cancelled" || span.status === "unfinished";
    const pale = isWait(span) || isGroup(span);
    pen.globalAlpha = (span.matches ? 1 : 0.15) * (hollow && !pale ? 0.35 : 1);
    this.#fill(failed && !isGroup(span) ? "failed" : span.look, left, top, width, BAR);
    pen.globalAlpha = span.matches ? 1 : 0.3;
    if (width > 26) {
      const name = span.attempt > 1 ? `↻${span.attempt - 1} ${span.name}` : span.name;
      const label = `${name}  ${formatDuration(span.duration)}${span.cost ? `  ${formatCost(span.cost)}` : ""}`;
      const color = failed ? (isGroup(span) ? "failed" : "on-bar") : pale || hollow ? "ink" : "on-bar";
      this.#write(pen.measureText(label).width < width - 10 ? label : name, color, left + 5, top + BAR / 2, width - 9);
    }
    pen.globalAlpha = 1;
    if (span === this.chosen) {
      Object.assign(pen, { strokeStyle: this.colors.ink, lineWidth: 2 });
      pen.strokeRect(left - 1, top - 1, width + 2, BAR + 2);
    }
  }

  #fill(color, x, y, width, height) {
    this.pen.fillStyle = this.colors[color];
    this.pen.fillRect(x, y, width, height);
  }

  #write(text, color, x, y, room) {
    const { pen } = this;
    const whole = pen.measureText(text).width;
    if (whole > room) text = `${text.slice(0, Math.max(0, Math.floor((text.length * (room - 14)) / whole)))}…`;
    pen.fillStyle = this.colors[color];
    pen.fillText(text, x, y + 0.5, Math.min(room, whole));
  }
}
