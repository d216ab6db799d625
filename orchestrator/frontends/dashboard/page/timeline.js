// A bar for each recent request, from its arrival, in the colours of its phases.

import { byId, element, setText } from "./dom.js";
import { amount, counted, duration, ticks } from "./format.js";
import { isEncoder } from "./task.js";

const MISSES = { failed: "failed", pause: "paused", first_token: "late start", gap: "slow gaps" };
const HOLD_MS = 5000;

let heldUntil = 0;

// The rows hold still for a while after the mouse has moved over them, so that a tooltip can be read.
// `:hover` will not do: it also matches when the rows have grown under a mouse that rests.
export function setUpTimeline() {
  let lastPlace = null;
  addEventListener("pointermove", (event) => {
    const place = `${event.screenX} ${event.screenY}`;
    if (event.pointerType !== "mouse" || place === lastPlace) return;
    lastPlace = place;
    heldUntil = event.target.closest?.(".request") ? performance.now() + HOLD_MS : 0;
  });
}

export function showTimeline({ timeline, in_flight, limits, task }) {
  if (performance.now() < heldUntil) {
    setText(byId("timeline-note"), "Held for a moment, so that a request's details can be read.");
    return;
  }
  const marks = ticks(Math.max(1, ...timeline.flatMap((each) => each.spans.map(([, , end]) => end))), 6);
  const place = (node, startMs, endMs = startMs) => {
    node.style.left = `${(100 * startMs) / marks.at(-1)}%`;
    node.style.width = `${(100 * (endMs - startMs)) / marks.at(-1)}%`;
    return node;
  };
  const showsLimit = limits.ttft_ms <= marks.at(-1);
  const rows = timeline.map((request) => {
    const bars = request.spans.map(([phase, start, end]) => place(element("span", `span ${phase}`), start, end));
    if (showsLimit) bars.push(place(element("span", "deadline"), limits.ttft_ms));
    const output = isEncoder(task) ? "" : ` → ${amount(request.output_tokens)}`;
    const lengths = element("span", "", amount(request.prompt_tokens) + output);
    const row = element("div", "request", lengths, element("span", "track", ...bars), outcome(request, task));
    row.title = describe(request, task);
    return row;
  });
  const labels = marks.map((ms) => place(element("span", "tick", ms ? duration(ms) : "0"), ms));
  const axis = element("div", "axis note", element("span", "", "Tokens"), element("span", "track", ...labels));
  byId("timeline").replaceChildren(...(rows.length ? [axis, ...rows] : []));

  const live = timeline.filter((each) => each.ending === null).length;
  const notes = [
    rows.length ? "Time since each one's arrival." : "No request has come yet.",
    showsLimit ? `The line is the limit on the ${isEncoder(task) ? "result" : "first token"}.` : "",
    live < in_flight ? `${live} of the ${amount(in_flight)} in flight are shown.` : "",
  ];
  setText(byId("timeline-note"), notes.filter(Boolean).join(" "));
}

function outcome({ ending, misses, spans }, task) {
  if (ending === null) {
    const isPausedNow = misses.includes("pause") && spans.findLast(([phase]) => phase !== "early transfer")[0] !== "decode";
    return element("span", misses.length ? "error" : "note", isPausedNow ? "stalled" : "in flight");
  }
  const miss = Object.keys(MISSES).find((each) => misses.includes(each));
  if (miss) return element("span", "error", miss === "first_token" && isEncoder(task) ? "late" : MISSES[miss]);
  if (ending === "cancelled" || ending === "timed_out") return element("span", "note", ending.replace("_", " "));
  return element("span", "good", "within");
}

function describe(request, task) {
  const firstToken = duration(request.first_token_ms);
  const gaps = `p95 gap ${duration(request.tail_gap_ms)}, longest ${duration(request.longest_gap_ms)}`;
  return [
    `Request ${request.global_id} on ${request.workers.join(" and ") || "no worker"}`,
    ...request.spans.map(([phase, start, end]) => `${phase}: ${duration(end - start)}`),
    isEncoder(task) ? `Result after ${firstToken}` : `First token after ${firstToken}, ${gaps}`,
    ...(request.failovers ? [counted(request.failovers, "failover")] : []),
  ].join("\n");
}
