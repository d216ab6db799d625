// Asks the server for a snapshot every second, and shows it, or why there is none.

import { Refusal, fetchSnapshot, hasKey, setKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { showLatency } from "./latency.js";
import { showOverview } from "./overview.js";
import { setUpPrompt, showTargets } from "./prompt.js";
import { remember } from "./rates.js";
import { showTimeline } from "./timeline.js";
import { showWorkers } from "./workers.js";

const INTERVAL_MS = 1000;

let latest = null;
let heardAt = null;

function setState(state, label, trouble = "") {
  document.body.dataset.state = state;
  setText(byId("connection"), label);
  setText(byId("trouble"), trouble);
  byId("trouble").hidden = !trouble;
  byId("key-form").hidden = state !== "locked";
  document.querySelector("main").hidden = state === "locked" || latest === null;
}

function draw() {
  if (latest === null) return;
  setText(byId("model"), latest.model);
  for (const show of [showOverview, showWorkers, showLatency, showTimeline, showTargets]) show(latest);
}

function askForKey() {
  setState("locked", "Locked");
  setText(byId("key-error"), hasKey() ? "The key is wrong." : "");
  byId("key").focus();
  return new Promise((resolve) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      setKey(byId("key").value.trim());
      byId("key").value = "";
      resolve();
    };
  });
}

async function refresh() {
  try {
    latest = await fetchSnapshot();
  } catch (error) {
    if (error.status === 401) return askForKey().then(refresh);
    const cause = error instanceof Refusal ? ` (${error.message})` : "";
    const age = heardAt ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : "";
    return setState("unreachable", "Unreachable", `The server cannot be reached${cause}. Still trying.${age}`);
  }
  heardAt = new Date();
  remember(latest);
  if (latest.draining) setState("draining", "Draining", "The cluster is draining, and takes no new requests.");
  else setState("live", "Live");
  draw();
}

async function keepFresh() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(keepFresh, INTERVAL_MS);
  }
}

setUpPrompt();
addEventListener("resize", draw);
keepFresh();
