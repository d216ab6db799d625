// Turns the server's running totals into rates over the last few snapshots.

const SPAN_S = 8;

let snapshots = [];

export function remember(snapshot) {
  const isRecent = (each) => each.clock_s < snapshot.clock_s && snapshot.clock_s - each.clock_s <= SPAN_S;
  snapshots = [...snapshots.filter(isRecent), snapshot];
}

// A second's growth of what `totalOf` reads from a snapshot. Null until two have it, and after a restart.
export function rateOf(totalOf) {
  const known = snapshots.filter((each) => typeof totalOf(each) === "number");
  if (known.length < 2) return null;
  const [first, last] = [known[0], known.at(-1)];
  const growth = totalOf(last) - totalOf(first);
  return growth < 0 ? null : growth / (last.clock_s - first.clock_s);
}
