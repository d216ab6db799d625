// A dot for each request that has ended lately, against each limit.

import { byId, setText, shape } from "./dom.js";
import { amount, duration, ticks } from "./format.js";
import { isEncoder } from "./task.js";

const MARGIN = { left: 50, right: 6, top: 10, bottom: 20 };

export function showLatency({ latency, limits, task }, isStale) {
  setText(byId("first-tokens-name"), isEncoder(task) ? "Time to the result" : "First token");
  setText(byId("limits-note"), limits.are_defaults ? "Default limits: set yours with slo" : "Limits from slo");
  plot(byId("first-tokens"), latency.first_tokens, limits.ttft_ms, latency.window_s, isStale);
  if (!isEncoder(task)) plot(byId("tail-gaps"), latency.tail_gaps, limits.gap_ms, latency.window_s, isStale);
}

function plot(figure, { points, median_ms }, limitMs, windowS, isStale) {
  const values = points.map(([, ms]) => ms);
  const over = values.filter((ms) => ms > limitMs).length;
  const note = values.length ? `median ${duration(median_ms)} · ${amount(over)} over` : "none lately";
  setText(figure.querySelector(".note"), note);

  const chart = figure.querySelector("svg");
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const levels = ticks(Math.max(1.2 * limitMs, ...values), 4);
  const x = (ageS) => right - ((right - left) * ageS) / (windowS || 1);
  const y = (ms) => bottom - ((bottom - MARGIN.top) * ms) / levels.at(-1);
  const rule = (ms, kind) => shape("line", { class: kind, x1: left, x2: right, y1: y(ms), y2: y(ms) });
  chart.replaceChildren(
    ...levels.map((ms) => rule(ms, "grid")),
    ...levels.map((ms) => shape("text", { x: left - 6, y: y(ms) + 4, "text-anchor": "end" }, ms ? duration(ms) : "0")),
    shape("text", { x: left, y: height - 3 }, `${amount(windowS)} s ${isStale ? "earlier" : "ago"}`),
    shape("text", { x: right, y: height - 3, "text-anchor": "end" }, isStale ? "last news" : "now"),
    ...points.map(([ageS, ms]) => shape("circle", { class: ms > limitMs ? "over" : "", cx: x(ageS), cy: y(ms), r: 3 })),
    rule(limitMs, "limit"),
    shape("text", { class: "limit", x: left + 2, y: y(limitMs) - 5 }, `limit ${duration(limitMs)}`),
  );
}
