// Computations on a line's buckets that are needed to draw it.

/** Return an exponential moving average, corrected for its bias towards zero at the start. Nulls stay null. */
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

/** Return the index of the x value nearest to a position. */
export function nearest(xs, position) {
  let [low, high] = [0, xs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (xs[middle] < position) low = middle;
    else high = middle;
  }
  return position - xs[low] <= xs[high] - position ? low : high;
}

/** Return the lowest and highest of the values that pass the test, or null if none does. */
export function extent(arrays, passes) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (const value of values) {
      if (!passes(value)) continue;
      low = Math.min(low, value);
      high = Math.max(high, value);
    }
  }
  return low <= high ? [low, high] : null;
}

/** Return the longest gap between readings that is not an outage. No line is drawn across a longer one. */
export function longestNormalGap(times) {
  const pauses = times.slice(1).map((time, index) => time - times[index]);
  // The first gaps are the longest regular ones, since old readings are thinned the most.
  const usual = Math.max(...[pauses, pauses.slice(0, 9)].map((some) => some.toSorted((a, b) => a - b)[some.length >> 1]));
  return Math.max(5, 4 * usual || 0);
}

/** Return a line's x range. A bucket's x is its end, so the line begins about one bucket before its first x. */
export function span({ x, count }) {
  const start = count[0] > 1 && x.length > 1 ? 2 * x[0] - x[1] : x[0];
  return [x[0] >= 0 ? Math.max(0, start) : start, x.at(-1)];
}
