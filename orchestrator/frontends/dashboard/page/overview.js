// The bottleneck, and the headline figures.

import { byId, element, meter, setText } from "./dom.js";
import { UNKNOWN, amount, percent } from "./format.js";
import { rateOf } from "./rates.js";
import { isEncoder } from "./task.js";

const NO_NEWS = { level: "quiet", headline: "No news from the server", detail: "Its state is not known.", sides: [] };

const perSecond = (name) => rateOf((each) => each.counters?.[name]);

// A stale snapshot gives no verdict and no figure, since those would be read as the present.
export function showOverview(snapshot, isStale) {
  const { level, headline, detail, sides } = isStale ? NO_NEWS : snapshot.bottleneck;
  const isRefusing = level === "good" && perSecond("refused") > 0;
  byId("bottleneck").dataset.level = isRefusing ? "warning" : level;
  setText(byId("headline"), headline);
  setText(byId("detail"), isRefusing ? `${detail} Requests are being refused.` : detail);
  byId("sides").replaceChildren(...sides.map((side) => sideLoad(side, isEncoder(snapshot.task))));
  const figures = figuresOf(snapshot).map((each) => (isStale ? figure(each[0], UNKNOWN, "not known") : figure(...each)));
  byId("figures").replaceChildren(...figures);
}

// The arguments of `figure` for each one.
function figuresOf({ latency: { judged, within, window_s }, in_flight, stalled, task }) {
  const refused = perSecond("refused");
  const troubles = [stalled && `${amount(stalled)} stalled`, refused && `${amount(refused)} refused a second`];
  const share = judged ? percent(Math.floor((100 * within) / judged) / 100) : UNKNOWN; // one miss is not 100%
  return [
    ["Within the limits", share, `${amount(within)} of ${amount(judged)} in ${amount(window_s)} s`],
    ["Requests", amount(in_flight), ["in flight", ...troubles.filter(Boolean)].join(", "), troubles.some(Boolean)],
    [isEncoder(task) ? "Input" : "Prompts", amount(perSecond("prompt_tokens")), "tokens a second"],
    isEncoder(task)
      ? ["Texts", amount(perSecond("finished")), "a second"]
      : ["Answers", amount(perSecond("output_tokens")), "tokens a second"],
  ];
}

function sideLoad({ role, needed, ready, load, is_overloaded }, isOnlySide) {
  return element(
    "div",
    `side ${role}`,
    element("span", "role", isOnlySide ? "Load" : role),
    element("span", "note", `needs ${needed.toFixed(1)} workers, has ${amount(ready)}`),
    element("b", is_overloaded ? "error" : "", percent(load)),
    meter(["fill", load]),
  );
}

function figure(name, value, note, isBad = false) {
  const remark = element("dd", isBad ? "error" : "note", note);
  return element("div", "", element("dt", "note", name), element("dd", "value", value), remark);
}
