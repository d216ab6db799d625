// The workers by role, and the KV that has moved between them.

import { byId, element, meter, setText, shape } from "./dom.js";
import { amount, bytes, counted, duration, percent } from "./format.js";
import { rateOf } from "./rates.js";

const ROLES = ["context", "mixed", "generation"];
const MAX_ROOMY_WORKERS = 8;
const MAX_LISTED_PAIRS = 4;

export function showWorkers({ workers, transfers }) {
  const isCrowded = workers.length > MAX_ROOMY_WORKERS;
  const cards = new Map(workers.map((worker) => [worker.name, card(worker, isCrowded)]));
  const groups = ROLES.flatMap((role) => {
    const own = workers.filter((each) => each.role === role).map((each) => cards.get(each.name));
    return own.length ? [element("div", `group ${role}`, element("h3", "role", role), ...own)] : [];
  });
  byId("workers").classList.toggle("crowded", isCrowded);
  byId("workers").classList.toggle("one-role", groups.length < 2);
  byId("senders").replaceChildren(...groups.slice(0, -1));
  byId("receivers").replaceChildren(...groups.slice(-1));
  const ready = `${workers.filter((each) => each.state === "ready").length} of ${workers.length} ready`;
  setText(byId("workers-note"), isCrowded ? `${ready}. Rows show busy, KV, and running + waiting.` : ready);
  drawFlows(transfers.pairs, cards);
  listTransfers(transfers);
}

function card({ name, state, node, restarts, running, waiting, kv_blocks: { total, in_use, cached } }, isBrief) {
  const stepping = rateOf((snapshot) => snapshot.workers.find((each) => each.name === name)?.busy_s);
  const busy = stepping === null ? null : Math.min(stepping, 1); // steps can overlap
  const used = in_use / (total || 1);
  const requests = `${amount(running)} running · ${amount(waiting)} waiting`;
  const summary = isBrief ? `${running} + ${waiting}` : requests;
  const plain = (text) => element("span", "", text);
  const gauge = (label, share, ...more) =>
    element("span", "gauge", plain(label), meter(["fill", share ?? 0], ...more), plain(percent(share)));
  const made = element(
    "div",
    `worker ${state}`,
    element("b", "name", name),
    state === "ready" ? element("span", "note", summary) : element("span", "state", state),
    gauge("Busy", busy),
    gauge("KV", used, ["fill faint", cached / (total || 1)]),
  );
  const blocks = `${in_use} of ${total} blocks in use, and ${cached} cached`;
  const details = [`${name} on ${node}`, requests, `${percent(busy)} busy`, blocks, counted(restarts, "restart")];
  made.title = details.join("\n");
  return made;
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
