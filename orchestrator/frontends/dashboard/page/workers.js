// The workers by role, and the KV that has moved between them.

import { byId, element, meter, setText, shape } from "./dom.js";
import { amount, bytes, counted, duration, percent } from "./format.js";
import { rateOf } from "./rates.js";
import { isEncoder } from "./task.js";

const ROLES = ["context", "mixed", "generation"];
const MAX_ROOMY_WORKERS = 8;
const MAX_LISTED_PAIRS = 4;

export function showWorkers({ workers, transfers, task }, isStale) {
  const isCrowded = workers.length > MAX_ROOMY_WORKERS;
  const hasKv = !isEncoder(task);
  const cards = new Map(workers.map((worker) => [worker.name, card(worker, isCrowded, hasKv)]));
  const groups = hasKv ? groupsByRole(workers, cards) : [element("div", "group mixed", ...cards.values())];
  byId("workers").classList.toggle("crowded", isCrowded);
  byId("workers").classList.toggle("one-role", groups.length < 2);
  byId("senders").replaceChildren(...groups.slice(0, -1));
  byId("receivers").replaceChildren(...groups.slice(-1));

  const numReady = workers.filter((each) => each.state === "ready").length;
  const ready = `${numReady} of ${workers.length} ${isStale ? "were ready" : "ready"}`;
  const counts = hasKv ? "running + in transfer + waiting" : "running + waiting";
  const columns = `busy, ${hasKv ? "KV, " : ""}and ${workers.some((each) => each.counts) ? counts : "requests"}`;
  setText(byId("workers-note"), isCrowded ? `${ready}. Rows show ${columns}.` : ready);
  drawFlows(transfers.pairs, cards);
  listTransfers(transfers);
}

function groupsByRole(workers, cards) {
  return ROLES.flatMap((role) => {
    const own = workers.filter((each) => each.role === role).map((each) => cards.get(each.name));
    return own.length ? [element("div", `group ${role}`, element("h3", "role", role), ...own)] : [];
  });
}

function card(worker, isBrief, hasKv) {
  const { name, state, node, deaths, restarts, last_death } = worker;
  const { total, in_use, cached } = worker.kv_blocks;
  const isDown = state === "dead" || state === "starting";
  const stepping = rateOf((snapshot) => snapshot.workers.find((each) => each.name === name)?.busy_s);
  const busy = stepping === null || isDown ? null : Math.min(stepping, 1); // steps can overlap
  const requests = requestCounts(worker, hasKv);
  const plain = (text) => element("span", "", text);
  const gauge = (label, share, ...more) =>
    element("span", "gauge", plain(label), meter(["fill", share ?? 0], ...more), plain(percent(share)));

  const made = element("div", `worker ${state}`, element("b", "name", name));
  if (state !== "ready") made.append(element("span", "state", state));
  if (isBrief && state === "ready") made.append(element("span", "counts", requests.map(([count]) => count).join(" + ")));
  const phrases = requests.map(([count, words]) => `${amount(count)} ${words}`);
  if (!isBrief) made.append(element("span", "counts", ...phrases.map((each) => plain(`${each} `))));
  made.append(gauge("Busy", busy));
  if (hasKv) made.append(gauge("KV", isDown ? null : in_use / (total || 1), ["fill faint", cached / (total || 1)]));
  if (last_death) made.append(element("span", "death error", `Died ${deaths > 1 ? `${deaths} times` : "once"}: ${last_death}`));

  const blocks = hasKv ? [`${in_use} of ${total} blocks in use, and ${cached} cached`] : [];
  const details = [`${name} on ${node}`, phrases.join(", "), `${percent(busy)} busy`, ...blocks];
  made.title = [...details, counted(restarts, "restart")].join("\n");
  return made;
}

// Pairs of a count and its words. Without metrics, only their total is known.
function requestCounts({ counts, requests }, hasKv) {
  if (counts === null) return [[requests, "in flight"]];
  return [[counts.running, "running"], ...(hasKv ? [[counts.transfer, "in transfer"]] : []), [counts.waiting, "waiting"]];
}

function drawFlows(pairs, cards) {
  const frame = byId("flows").getBoundingClientRect();
  const widest = Math.max(2, 12 / Math.sqrt(pairs.length));
  const anchor = (name) => {
    const { left, top, height } = cards.get(name).getBoundingClientRect();
    return { x: left < frame.left ? 0 : frame.width, y: top + height / 2 - frame.top };
  };
  const curves = pairs
    .filter((pair) => cards.has(pair.from) && cards.has(pair.to))
    .map((pair) => {
      const [from, to, middle] = [anchor(pair.from), anchor(pair.to), frame.width / 2];
      return shape("path", {
        d: `M${from.x} ${from.y}C${middle} ${from.y} ${middle} ${to.y} ${to.x} ${to.y}`,
        "stroke-width": Math.max(1, (widest * pair.bytes) / (pairs[0].bytes || 1)),
      });
    });
  byId("flows").replaceChildren(...curves);
}

function listTransfers({ pairs, num_pairs, count, bytes: moved, window_s }) {
  const rows = pairs.slice(0, MAX_LISTED_PAIRS).map((pair) => {
    const cells = [`${pair.from} → ${pair.to}`, amount(pair.count), bytes(pair.bytes), duration(pair.mean_ms)];
    return element("tr", "", ...cells.map((text) => element("td", "", text)));
  });
  byId("pairs").replaceChildren(...rows);
  byId("transfers").hidden = !count;
  const what = count ? `${counted(count, "transfer")} moved ${bytes(moved)}` : "No KV moved";
  const rest = num_pairs > rows.length ? ` The busiest ${rows.length} of ${num_pairs} pairs:` : "";
  setText(byId("transfers-note"), `${what} in the last ${amount(window_s)} s.${rest}`);
}
