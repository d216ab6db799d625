// The bottleneck, and the headline figures.

import { byId, element, meter, setText } from "./dom.js";
import { UNKNOWN, amount, percent } from "./format.js";
import { rateOf } from "./rates.js";

export function showOverview(snapshot) {
  const { level, headline, detail, sides } = snapshot.bottleneck;
  byId("bottleneck").dataset.level = level;
  setText(byId("headline"), headline);
  const { judged, within, window_s } = snapshot.latency;
  // Room is about throughput: a single step can still take longer than a limit.
  const caveat = level === "good" && within < judged / 2 ? " Yet most recent requests missed a limit." : "";
  setText(byId("detail"), detail + caveat);
  byId("sides").replaceChildren(...sides.map(sideLoad));

  const perSecond = (name) => rateOf((each) => each.counters?.[name]);
  const refused = perSecond("refused");
  const refusals = refused ? `, and ${amount(refused)} refused a second` : "";
  const share = judged ? percent(Math.floor((100 * within) / judged) / 100) : UNKNOWN; // one miss is not 100%
  byId("figures").replaceChildren(
    figure("Within the limits", share, `${amount(within)} of ${amount(judged)} in ${amount(window_s)} s`),
    figure("Requests", amount(snapshot.in_flight), `in flight${refusals}`, refused > 0),
    figure("Prompts", amount(perSecond("prompt_tokens")), "tokens a second"),
    figure("Answers", amount(perSecond("output_tokens")), "tokens a second"),
  );
}

function sideLoad({ role, needed, ready, load }) {
  return element(
    "div",
    `side ${role}`,
    element("span", "role", role),
    element("span", "note", `needs ${needed.toFixed(1)} workers, has ${amount(ready)}`),
    element("b", load > 1 ? "error" : "", percent(load)),
    meter(["fill", load]),
  );
}

function figure(name, value, note, isBad = false) {
  const remark = element("dd", isBad ? "error" : "note", note);
  return element("div", "", element("dt", "note", name), element("dd", "value", value), remark);
}
