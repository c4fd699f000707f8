// The graphs, from a ring of samples (lib/stats/history.h).
import { clock, count, duration, html, svg } from "./format.js";

const HEIGHT = 124;
const MARGIN = { left: 48, right: 8, top: 8, bottom: 20 };
const GAP_STEPS = 3; // samples further apart than this are not joined
const MEAN_SECONDS = 10; // the least over which a rate or a mean is taken

const level = (name) => (sample) => sample.levels[name];

// How much one total grew for each unit that another did. Totals fall only if the ledger is lost.
const ratio = (above, below) => (sample, before) => {
  const grew = (name) => (name === "time" ? sample.time - before.time
    : sample.totals[name] - before.totals[name]);
  return grew(below) > 0 && grew(above) >= 0 ? grew(above) / grew(below) : undefined;
};

const WHOLE = { text: count, least: 4, whole: true };
const RATE = { text: count, least: 1 };
const SHARE = { text: (value) => `${Math.round(value)}%`, least: 100, steps: [25, 50] };
const TIME = {
  text: duration, least: 0.004,
  steps: [0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300,
    600, 1800, 3600, 7200, 21600],
};

const CHARTS = [
  ["Running", WHOLE, { tasks: level("running") }],
  ["Held", WHOLE, { tasks: level("held") }],
  ["Memory", SHARE, { reserved: level("reserved"), measured: level("measured") }],
  ["Load", SHARE, { slots: level("slots"), CPUs: level("cpus") }],
  ["Throughput", RATE, { "tasks a second": ratio("runs", "time") }],
  ["Wait", TIME, { mean: ratio("waited", "waits") }],
  ["Run time", TIME, { mean: ratio("ran", "runs") }],
  ["Hosts", WHOLE, { up: level("hosts_up"), down: level("hosts_down") }],
];

// Runs of [time, value], broken wherever nothing was recorded.
function runsOf({ samples, step, start }, valueOf) {
  const runs = [];
  let first = 0; // of the current run
  samples.forEach((sample, index) => {
    if (index === 0 || sample.time - samples[index - 1].time > GAP_STEPS * step) {
      first = index;
      runs.push([]);
    }
    const value = valueOf(sample, samples[Math.max(index - Math.ceil(MEAN_SECONDS / step), first)]);
    if (value !== undefined && sample.time >= start) runs.at(-1).push([sample.time, value]);
  });
  return runs.filter((run) => run.length);
}

function ticksUpTo(highest, unit) {
  const top = Math.max(highest, unit.least);
  const power = 10 ** Math.floor(Math.log10(top / 4));
  const round = [1, 2, unit.whole && power < 10 ? 2 : 2.5, 5, 10].map((each) => each * power);
  const step = [...(unit.steps ?? []), ...round].find((each) => each * 4 >= top);
  return Array.from({ length: Math.ceil(top / step) + 1 }, (_, index) => index * step);
}

function timeTicks({ start, end }) {
  const step = [60, 120, 180, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800]
    .find((each) => each * 4 >= end - start);
  const zone = new Date(end * 1000).getTimezoneOffset() * 60;
  const parts = step < 86400 ? { hour: "2-digit", minute: "2-digit" } : { month: "short", day: "numeric" };
  const ticks = [];
  for (let time = Math.ceil((start - zone) / step) * step + zone; time <= end; time += step)
    ticks.push([time, clock(time, parts)]);
  return ticks;
}

function plot(title, series, unit, history, width, pointed) {
  const values = series.flatMap(({ runs }) => runs.flat().map(([, value]) => value));
  const ticks = ticksUpTo(Math.max(0, ...values), unit);
  const [right, floor] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = (time) => MARGIN.left + ((time - history.start) / (history.end - history.start)) * (right - MARGIN.left);
  const y = (value) => floor - (value / ticks.at(-1)) * (floor - MARGIN.top);
  const path = (run) => run.map(([time, value]) => `${x(time).toFixed(1)},${y(value).toFixed(1)}`).join("L");
  const area = (run) => `M${x(run[0][0])},${floor}L${path(run)}V${floor}Z`;
  return svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, role: "img", "aria-label": title },
    ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${MARGIN.left},${y(tick)}H${right}` }),
      svg("text", { x: MARGIN.left - 6, y: y(tick) + 4, "text-anchor": "end" }, unit.text(tick))]),
    !pointed && timeTicks(history).filter(([time]) => x(time) < width - 18).map(([time, text]) =>
      svg("text", { x: x(time), y: HEIGHT - 4, "text-anchor": "middle" }, text)),
    series.map(({ runs }, index) => svg("g", { class: `series-${index}` },
      index === 0 && svg("path", { class: "area", d: runs.map(area).join("") }),
      svg("path", { class: "line", d: runs.map((run) => `M${path(run)}h0`).join("") }))),
    pointed && [
      svg("path", { class: "pointer", d: `M${x(pointed)},${MARGIN.top}V${floor}` }),
      svg("text", { x: Math.min(x(pointed), width - 40), y: HEIGHT - 4, "text-anchor": "middle" },
        clock(pointed, { weekday: "short", hour: "2-digit", minute: "2-digit", second: "2-digit" }))]);
}

function chart([title, unit, lines], history, width, pointed) {
  const series = Object.entries(lines).map(([name, valueOf]) => ({ name, runs: runsOf(history, valueOf) }));
  const legend = series.map(({ name, runs }, index) => {
    const point = runs.flat().findLast(([time]) => time <= (pointed ?? Infinity));
    return runs.length > 0 &&
      html(`li.series-${index}`, html("i"), html("b", point ? unit.text(point[1]) : "–"), ` ${name}`);
  });
  return html("figure",
    html("figcaption", html("h3", title), html("ul.legend", legend)),
    plot(title, series, unit, history, width, pointed));
}

// A young ring is shown over less than its span. `pointerX` is in pixels from a chart's left edge.
export function chartsPanel(ring, now, width, pointerX) {
  const age = now - (ring.samples[0]?.time ?? now);
  const span = Math.min(Math.max(age, ring.span / 5), ring.span);
  const history = { ...ring, start: now - span, end: now };
  const along = (pointerX - MARGIN.left) / (width - MARGIN.left - MARGIN.right);
  const pointed = along >= 0 && along <= 1 ? history.start + along * span : undefined;
  return CHARTS.map((each) => chart(each, history, width, pointed));
}
