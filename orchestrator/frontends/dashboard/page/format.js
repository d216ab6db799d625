// Numbers as people read them.

export const UNKNOWN = "–";

const brief = (value) => (value >= 100 ? Math.round(value) : Number(value.toPrecision(3))).toLocaleString("en");

export const amount = (value) => (value === null ? UNKNOWN : brief(Number(value.toFixed(value < 10 ? 1 : 0))));
export const percent = (share) => (share === null ? UNKNOWN : `${Math.round(100 * share)}%`);
export const counted = (count, noun) => `${amount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms === null) return UNKNOWN;
  return ms < 1000 ? `${amount(ms)} ms` : `${brief(ms / 1000)} s`;
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${brief(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// Round values from 0 to at least `highest`, in no more than `most` steps.
export function ticks(highest, most) {
  const power = 10 ** Math.floor(Math.log10(highest / most));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * most >= highest);
  return Array.from({ length: Math.ceil(highest / step) + 1 }, (_, index) => index * step);
}
