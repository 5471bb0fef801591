// What is worked out from a line's buckets before it is drawn.

/** An exponential moving average that has no pull towards zero at its start. Null stays null. */
export function smoothed(values, weight) {
  let sum = 0;
  let share = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = weight * sum + (1 - weight) * value;
    share = weight * share + (1 - weight);
    return sum / share;
  });
}

/** The index of the x nearest to a position. */
export function nearest(xs, position) {
  let [low, high] = [0, xs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (xs[middle] < position) low = middle;
    else high = middle;
  }
  return position - xs[low] <= xs[high] - position ? low : high;
}

/** The lowest and highest of the values that pass; null if none does. */
export function extent(arrays, passes) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (const value of values) if (passes(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low <= high ? [low, high] : null;
}

/** Readings come at a steady pace, so a longer pause than this is an outage, across which no line is drawn. */
export function longestUsualPause(times) {
  const pauses = times.slice(1).map((time, index) => time - times[index]);
  // The first pauses are the longest regular ones, since old readings are the thinnest.
  const usual = Math.max(...[pauses, pauses.slice(0, 9)].map((some) => some.toSorted((a, b) => a - b)[some.length >> 1]));
  return Math.max(5, 4 * usual || 0);
}

/** From a line's first point to its last. A bucket stands at its end, so the first begins about one bucket earlier. */
export function span({ x, count }) {
  const start = count[0] > 1 && x.length > 1 ? 2 * x[0] - x[1] : x[0];
  return [x[0] >= 0 ? Math.max(0, start) : start, x.at(-1)];
}
