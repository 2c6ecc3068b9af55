
// The totals, the table and the details. Text from the run enters the page only as text nodes.

const ROW = 26;
const byId = (id) => document.getElementById(id);
const chart = new Chart(byId("chart"), byId("canvas"), byId("extent"));
const COLUMNS = [
  { title: "Step", key: "name", text: (span) => span.name },
  { title: "Branch", key: "line", text: (span) => formatBranch(span.branch) },
  { title: "Start", key: "start", text: (span) => formatOffset(span.start) },
  { title: "Duration", key: "duration", text: (span) => formatDuration(span.duration), descending: true },
  { title: "Tokens", key: "tokens", text: (span) => (span.tokens ? formatCount(span.tokens) : ""), descending: true },
  { title: "Cost", key: "cost", text: (span) => (span.cost === 0 ? "" : formatCost(span.cost)), descending: true },
  { title: "Outcome", key: "status", text: formatStatus },
];
let order = { key: "start", descending: false };
let listed = spans;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const swatch = (look) => element("i", { style: `background: var(--${look})` });
const term = (name, value) => [element("dt", {}, name), element("dd", {}, value)];
const clock = (micros) => new Date(data.origin * 1e3 + micros / 1e3).toLocaleString([], { timeZoneName: "short" });

function showHeader() {
  const steps = spans.filter((span) => !isGroup(span));
  const tokens = sum(spans, (span) => span.tokens);
  const cost = spans.some((span) => span.cost === null) ? null : sum(spans, (span) => span.cost);
  const failures = sum(steps, (span) => span.status === "failed");
  const totals = {
    Elapsed: formatDuration(finish),
    Waiting: formatDuration(waited),
    Steps: formatCount(steps.length),
    Failed: formatCount(failures),
    Retries: formatCount(sum(steps, (span) => span.attempt > 1)),
    ...(tokens ? { Tokens: formatCount(tokens) } : {}),
    ...(cost !== 0 ? { Cost: formatCost(cost) } : {}),
  };
  document.title = byId("title").textContent = data.title;
  byId("status").textContent = data.status;
  byId("status").classList.toggle("failed", data.status === "failed");
  byId("started").textContent = spans.length ? `Started ${clock(0)}` : "";
  byId("totals").append(...Object.entries(totals).map((total) => element("div", {}, ...term(...total))));
  const looks = [...KINDS.filter((look) => steps.some((span) => span.look === look)), ...(failures ? ["failed"] : [])];
  byId("legend").append(...looks.map((look) => element("li", {}, swatch(look), look)));
  byId("folding").hidden = !gaps.length;
}

function list() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const span of spans) {
    const text = words.length ? `${span.name} ${span.kind} ${formatStatus(span)} ${span.detail}`.toLowerCase() : "";
    span.matches = words.every((word) => text.includes(word));
  }
  const { key, descending } = order;
  listed = spans.filter((span) => span.matches);
  listed.sort((a, b) => (descending ? -1 : 1) * ((a[key] > b[key]) - (a[key] < b[key])));
  COLUMNS.forEach((column, index) => {
    const sorted = column.key === key;
    const textContent = column.title + (sorted ? (descending ? " ↓" : " ↑") : "");
    Object.assign(byId("columns").children[index], { textContent, className: sorted ? "sorted" : "" });
  });
  byId("rows").style.height = `${listed.length * ROW}px`;
  byId("scroller").scrollTop = 0;
  showRows();
  chart.refresh();
}

/** Only the rows in sight exist. */
function showRows() {
  const { scrollTop, clientHeight } = byId("scroller");
  const first = Math.floor(scrollTop / ROW);
  const rows = listed.slice(first, first + Math.ceil(clientHeight / ROW) + 1).map((span, index) => {
    const cells = COLUMNS.map((column) => element("span", {}, column.text(span)));
    cells[0].prepend(swatch(span.look));
    cells.at(-1).classList.toggle("failed", span.status === "failed");
    const className = span === chart.chosen ? "row chosen" : "row";
    return element("div", { className, style: `top: ${(first + index) * ROW}px`, onclick: () => pick(span) }, ...cells);
  });
  const nothing = element("p", { className: "empty" }, spans.length ? "No step matches." : "There are no steps yet.");
  byId("rows").replaceChildren(...(listed.length ? rows : [nothing]));
}

function showDetails(span) {
  const help = element("p", {}, "Click a step to see it here. Drag to pan; Ctrl and the wheel, or a double click, zooms.");
  if (!span) return byId("details").replaceChildren(help);
  const facts = [["Started", clock(span.start)], ...COLUMNS.slice(3).map((column) => [column.title, column.text(span)])];
  byId("details").replaceChildren(
    element("h2", {}, swatch(span.look), span.name),
    element("dl", {}, ...facts.filter(([, value]) => value).flatMap((fact) => term(...fact))),
    span.detail && element("pre", {}, span.detail),
    help,
  );
}

function choose(span) {
  const scroller = byId("scroller");
  const index = listed.indexOf(span);
  chart.chosen = span;
  if (index >= 0) {
    scroller.scrollTop = Math.min(index * ROW, Math.max(scroller.scrollTop, (index + 1) * ROW - scroller.clientHeight));
  }
  showRows();
  showDetails(span);
  chart.refresh();
}

function pick(span) {
  if (!span) return;
  choose(span);
  chart.reveal(span, false);
}

function showTip(event, span) {
  const tip = byId("tip");
  tip.hidden = !span;
  if (!span) return;
  tip.textContent = `${span.name} · ${formatDuration(span.duration)} · ${formatStatus(span)}`;
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

function followPointer(canvas) {
  const under = (event) => chart.spanAt(event.offsetX, event.offsetY);
  let drag = null;
  canvas.onpointerdown = (event) => {
    drag = { x: event.clientX, travelled: 0 };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    showTip(event, drag ? null : under(event));
    if (!drag) return;
    chart.pan(drag.x - event.clientX);
    drag = { x: event.clientX, travelled: drag.travelled + Math.abs(drag.x - event.clientX) };
  };
  canvas.onpointerup = (event) => drag?.travelled < 4 && choose(under(event));
  canvas.onlostpointercapture = () => (drag = null);
  canvas.onpointerleave = (event) => showTip(event, null);
  canvas.ondblclick = (event) => (under(event) ? chart.reveal(under(event), true) : chart.zoom(0.4, event.offsetX));
  canvas.onwheel = (event) => {
    if (event.ctrlKey || event.metaKey) chart.zoom(Math.exp(event.deltaY / 200), event.offsetX);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) chart.pan(event.deltaX);
    else return;
    event.preventDefault();
  };
}

function followKeys(event) {
  const move = (by) => pick(listed[listed.indexOf(chart.chosen) + by]);
  const action = {
    "+": () => chart.zoom(0.5),
    "=": () => chart.zoom(0.5),
    "-": () => chart.zoom(2),
    0: () => chart.fit(),
    "/": () => byId("search").focus(),
    ArrowLeft: () => chart.pan(-80),
    ArrowRight: () => chart.pan(80),
    ArrowDown: () => move(1),
    ArrowUp: () => move(-1),
  }[event.key];
  if (!action || event.target === byId("search") || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
}

for (const { key, descending = false } of COLUMNS) {
  const onclick = () => {
    order = { key, descending: order.key === key ? !order.descending : descending };
    list();
  };
  byId("columns").append(element("button", { onclick }));
}
byId("search").oninput = list;
byId("fold").onchange = (event) => chart.fold(event.target.checked);
byId("fit").onclick = () => chart.fit();
byId("scroller").onscroll = showRows;
new ResizeObserver(showRows).observe(byId("scroller"));
addEventListener("keydown", followKeys);
followPointer(byId("canvas"));
showHeader();
chart.chosen = spans.findLast((span) => span.status === "failed" && !isGroup(span));
showDetails(chart.chosen);
list();
