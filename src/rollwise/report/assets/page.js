"use strict";
const runs = JSON.parse(document.getElementById("runs").textContent);
const COLOURS = ["#2f6fde", "#d9730d", "#2a9d5c", "#c2409a", "#7a5bd6", "#0f9aa8", "#a38200"];
const LEADING = /^(reward|eval\/(.*\/)?reward|opd_reverse_kl|response_tokens|truncated|zero_advantage|entropy|grad_norm|logprob_gap|step_s)$/;
const PHASES = { rollout_s: "rollout", train_s: "training", sync_s: "sync" };
const [WIDTH, HEIGHT, LEFT, BOTTOM] = [360, 170, 50, 20];

const colour = (index) => COLOURS[index % COLOURS.length];
const figure = (x) => (x == null ? "none" : x && Math.abs(x) < 1e-3 ? x.toExponential(1) : String(Number(x.toPrecision(Math.abs(x) < 1000 ? 3 : 6))));
const union = (lists) => [...new Set(lists.flat())];

// A string among the children becomes a text node, never markup.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children.flat()) made.append(child);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function styled(made, style) {
  Object.assign(made.style, style);
  return made;
}

const runName = (run, index) => element("span", "", styled(element("span", "swatch"), { background: colour(index) }), run.name);

function table(header, rows) {
  const row = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  return element("div", "scroll", element("table", "", row("th", header), rows.map((cells) => row("td", cells))));
}

function overview() {
  const keys = ["reward", "eval/reward", "opd_reverse_kl"].filter((key) => runs.some((run) => run.curves[key]));
  const change = (curve) => (curve ? `${figure(curve[0][1])} → ${figure(curve.at(-1)[1])}` : "");
  const rows = runs.map((run, i) => [runName(run, i), String(run.steps), ...keys.map((key) => change(run.curves[key]))]);
  return table(["Run", "Steps", ...keys], rows);
}

function chart(key) {
  const bounds = runs.map((run) => [run.curves[`${key}_low`] ?? [], run.curves[`${key}_high`] ?? []]);
  const points = [...runs.flatMap((run) => run.curves[key] ?? []), ...bounds.flat(2)];
  const range = (axis) => [Math.min(...points.map((p) => p[axis])), Math.max(...points.map((p) => p[axis]))];
  const [[first, last], [low, high]] = [range(0), range(1)];
  const x = (step) => LEFT + ((step - first) / (last - first || 1)) * (WIDTH - LEFT - 8);
  const y = (value) => 8 + (high > low ? (high - value) / (high - low) : 0.5) * (HEIGHT - BOTTOM - 8);
  const path = (curve) => curve.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");

  const plot = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": key });
  for (const value of new Set([low, (low + high) / 2, high])) {
    plot.append(shape("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }));
    plot.append(shape("text", { x: LEFT - 5, y: y(value) + 4, "text-anchor": "end" }, figure(value)));
  }
  plot.append(shape("text", { x: LEFT, y: HEIGHT - 3 }, `step ${first}`));
  plot.append(shape("text", { x: WIDTH, y: HEIGHT - 3, "text-anchor": "end" }, String(last)));
  runs.forEach((run, i) => {
    const [curve, [lows, highs]] = [run.curves[key] ?? [], bounds[i]];
    plot.append(shape("polygon", { points: path([...lows, ...[...highs].reverse()]), fill: colour(i), opacity: 0.15 }));
    plot.append(shape("polyline", { points: path(curve), fill: "none", stroke: colour(i), "stroke-width": 1.5 }));
    for (const [step, value] of curve.length < 12 ? curve : []) {
      plot.append(shape("circle", { cx: x(step), cy: y(value), r: 2.5, fill: colour(i) }));
    }
  });

  const caption = element("figcaption", "dim");
  plot.onpointerleave = () => caption.replaceChildren();
  plot.onpointermove = (event) => {
    const distance = ([step]) => Math.abs(x(step) - (event.offsetX * WIDTH) / plot.clientWidth);
    const nearest = (curve) => curve.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    const readings = runs.map((run, i) => {
      const point = run.curves[key] && nearest(run.curves[key]);
      return point ? styled(element("span", "", `${figure(point[1])} at ${point[0]}\u2003`), { color: colour(i) }) : "";
    });
    caption.replaceChildren(...readings);
  };
  return element("figure", "chart", element("h3", "", key), plot, caption);
}

function curves() {
  const isBound = (key) => /^eval\/.*_(low|high)$/.test(key);
  const keys = union(runs.map((run) => Object.keys(run.curves))).filter((key) => !isBound(key));
  const grid = (leading) => element("div", "charts", keys.filter((key) => LEADING.test(key) === leading).map(chart));
  return [grid(true), element("details", "", element("summary", "", "All other metrics"), grid(false))];
}

function timings() {
  const perStep = (run, key) => (run.totals[key] ?? 0) / Math.max(1, run.steps);
  const slowest = Math.max(...runs.map((run) => perStep(run, "step_s")));
  return runs.flatMap((run, i) => {
    const phases = Object.entries(PHASES).map(([key, name], place) => {
      const width = `${(100 * perStep(run, key)) / (slowest || 1)}%`;
      return styled(element("div", "", name), { width, background: ["#46607f", "#7d5a44", "#5a7048"][place] });
    });
    const parts = Object.entries(PHASES).map(([key, name]) => `${name} ${figure(perStep(run, key))}`);
    const about = element("span", "dim", `\u2003${figure(perStep(run, "step_s"))} s a step: ${parts.join(", ")}`);
    return [element("div", "", runName(run, i), about), element("div", "bar", phases)];
  });
}

function turns(content) {
  if (typeof content === "string") return [element("div", "text", content)];
  return content.flatMap((turn) => [element("div", "dim", String(turn.role)), element("div", "text", String(turn.content))]);
}

function tinted(sample) {
  return element("div", "text", sample.tokens.map((token, i) => {
    const value = sample.divergences[i] ?? 0;
    const strength = (0.75 * Math.abs(value)) / (1 + Math.abs(value));
    const span = Object.assign(element("span", "token", token), { title: `divergence ${value}` });
    return styled(span, { background: `rgb(${value < 0 ? "47 111 222" : "230 80 40"} / ${strength})` });
  }));
}

function sampleCard(sample) {
  const parts = Object.entries(sample.rewards ?? {}).map(([name, value]) => `${name} ${figure(value)}`);
  const facts = [`reward ${figure(sample.reward)}`, ...parts, `advantage ${figure(sample.advantage)}`];
  if (sample.finish !== "stop") facts.push(`cut off (${sample.finish})`);
  const verdict = sample.advantage > 0 ? "better" : sample.advantage < 0 ? "worse" : "";
  const body = sample.tokens ? [tinted(sample)] : turns(sample.turns ?? sample.response);
  return element("div", `card sample ${verdict}`, element("div", "dim", facts.join(" · ")), body);
}

function browser() {
  const logs = runs.flatMap((run) =>
    union(run.groups.map((group) => group.kind)).map((kind) => ({
      name: `${run.name}: ${kind}`,
      groups: run.groups.filter((group) => group.kind === kind),
    })));
  if (!logs.length) return "No samples were logged.";
  const choice = Object.assign(element("select", "", logs.map((log) => new Option(log.name))), { ariaLabel: "Log" });
  const slider = Object.assign(element("input", ""), { type: "range", min: 0, value: 0, ariaLabel: "Group" });
  const [place, shown] = [element("span", "dim"), element("div", "")];
  function show() {
    const { groups } = logs[choice.selectedIndex];
    slider.max = groups.length - 1;
    const group = groups[slider.value];
    place.textContent = `step ${group.step}, group ${Number(slider.value) + 1} of ${groups.length}`;
    const key = group.samples.some((s) => s.tokens) ? "Red tokens diverge from the teacher; blue ones it likes more than the student does." : "";
    shown.replaceChildren(element("div", "card", turns(group.prompt)), element("div", "dim", key), ...group.samples.map(sampleCard));
  }
  const stepper = (label, by) => Object.assign(element("button", "", label), { onclick: () => (slider.stepUp(by), show()) });
  choice.onchange = slider.oninput = show;
  show();
  return [element("div", "controls", choice, stepper("Previous", -1), slider, stepper("Next", 1), place), shown];
}

function settings() {
  const rows = union(runs.map((run) => Object.keys(run.settings))).map((key) => [key, ...runs.map((run) => run.settings[key] ?? "")]);
  const differing = rows.filter(([, ...values]) => new Set(values).size > 1);
  const header = ["Setting", ...runs.map(runName)];
  const all = element("details", "", element("summary", "", "All settings"), table(["Setting", ...runs.map(runName)], rows));
  return differing.length ? [table(header, differing), all] : [all];
}

const sections = { Curves: curves(), "Where the time went": timings(), Groups: browser(), Settings: settings() };
document.querySelector("main").replaceChildren(
  element("h1", "", "Rollwise report"),
  overview(),
  ...Object.entries(sections).map(([title, content]) => element("section", "", element("h2", "", title), content)),
);
