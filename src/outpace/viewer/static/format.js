// Format numbers for display.

const MISSING = "–";
const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compactFormat = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

export const integer = (value) => (value == null ? MISSING : integerFormat.format(value));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;

export function number(value) {
  if (value == null) return MISSING;
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(1);
  if (size >= 100 || Number.isInteger(value)) return integer(value);
  return value.toFixed(size >= 10 ? 1 : size >= 1 ? 2 : size >= 0.01 ? 3 : 4);
}

export const compact = (value) =>
  Math.abs(value) >= 1000 ? compactFormat.format(value).replace("K", "k") : number(value);

export function duration(seconds) {
  if (seconds == null) return MISSING;
  const total = Math.round(seconds);
  if (total < 60) return `${total} s`;
  if (total < 3600) return `${Math.floor(total / 60)} min ${total % 60} s`;
  return `${Math.floor(total / 3600)} h ${Math.floor((total % 3600) / 60)} min`;
}
