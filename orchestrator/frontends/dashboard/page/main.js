// Asks the server for a snapshot every second, and shows it, or why there is none.

import { Refusal, fetchSnapshot, hasKey, setKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { showLatency } from "./latency.js";
import { showOverview } from "./overview.js";
import { setUpPrompt, showPrompt } from "./prompt.js";
import { remember } from "./rates.js";
import { isEncoder } from "./task.js";
import { setUpTimeline, showTimeline } from "./timeline.js";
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
  document.body.dataset.task = latest.task;
  document.body.classList.toggle("encoder", isEncoder(latest.task));
  const isStale = document.body.dataset.state === "unreachable";
  for (const show of [showOverview, showWorkers, showLatency, showTimeline, showPrompt]) show(latest, isStale);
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
    setState("unreachable", "Unreachable", `The server cannot be reached${cause}. Still trying.${age}`);
    return draw();
  }
  heardAt = new Date();
  remember(latest);
  if (!latest.draining) setState("live", "Live");
  else if (!latest.drained) setState("draining", "Draining", "The cluster is draining, and takes no new requests.");
  else setState("draining", "Drained", "The cluster has drained, and takes no new requests.");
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
setUpTimeline();
addEventListener("resize", draw);
keepFresh();
