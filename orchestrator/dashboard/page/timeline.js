// A bar for each recent request, from its arrival, in the colours of its phases.

import { byId, element, setText } from "./dom.js";
import { amount, counted, duration, ticks } from "./format.js";

const MISSES = { failed: "failed", first_token: "late start", gap: "slow gaps" };

export function showTimeline({ timeline, in_flight, limits }) {
  if (matchMedia("(hover: hover)").matches && byId("timeline").matches(":hover")) {
    setText(byId("timeline-note"), "Paused under the pointer, so that a request's details can be read.");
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
    const lengths = element("span", "", `${amount(request.prompt_tokens)} → ${amount(request.output_tokens)}`);
    const row = element("div", "request", lengths, element("span", "track", ...bars), outcome(request));
    row.title = describe(request);
    return row;
  });
  const labels = marks.map((ms) => place(element("span", "tick", ms ? duration(ms) : "0"), ms));
  const axis = element("div", "axis note", element("span", "", "Tokens"), element("span", "track", ...labels));
  byId("timeline").replaceChildren(...(rows.length ? [axis, ...rows] : []));

  const live = timeline.filter((each) => each.ending === null).length;
  const notes = [
    rows.length ? "Time since each one's arrival." : "No request has come yet.",
    showsLimit ? "The line is the limit on the first token." : "",
    live < in_flight ? `${live} of the ${amount(in_flight)} in flight are shown.` : "",
  ];
  setText(byId("timeline-note"), notes.filter(Boolean).join(" "));
}

function outcome({ ending, misses, first_token_ms }) {
  if (ending === null) return element("span", misses.length ? "error" : "note", "in flight");
  const miss = Object.keys(MISSES).find((each) => misses.includes(each));
  if (miss) return element("span", "error", MISSES[miss]);
  if (ending === "cancelled" || first_token_ms === null) return element("span", "note", ending.replace("_", " "));
  return element("span", "good", "within");
}

function describe(request) {
  return [
    `Request ${request.global_id} on ${request.workers.join(" and ") || "no worker"}`,
    ...request.spans.map(([phase, start, end]) => `${phase}: ${duration(end - start)}`),
    `First token after ${duration(request.first_token_ms)}, p95 gap ${duration(request.tail_gap_ms)}`,
    ...(request.failovers ? [counted(request.failovers, "failover")] : []),
  ].join("\n");
}
