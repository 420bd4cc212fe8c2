// The arithmetic of elastic/mesh.py. A test holds the two together.

export const AXES = ["dp", "pp", "sharding", "sp", "tp", "ep"];
// Slowest first. ep regroups the ranks of dp x sharding, and adds none of its own.
const RANK_AXES = AXES.slice(0, -1);

export class Mesh {
  constructor(text) {
    this.sizes = Object.fromEntries(AXES.map((axis) => [axis, 1]));
    for (const [, axis, size] of text.matchAll(/(\w+)=(\d+)/g)) {
      if (AXES.includes(axis)) this.sizes[axis] = Number(size);
    }
    // Those worth showing.
    this.axes = AXES.filter((axis) => axis === "dp" || this.sizes[axis] > 1);
  }

  toString() {
    return this.axes.map((axis) => `${axis}=${this.sizes[axis]}`).join(" ");
  }

  // Its groups are runs of neighbouring ranks, which are the easiest to see.
  get fastestAxis() {
    return this.axes.findLast((axis) => axis !== "ep");
  }

  coordinates(rank) {
    const at = {};
    for (const axis of RANK_AXES.toReversed()) {
      at[axis] = rank % this.sizes[axis];
      rank = Math.floor(rank / this.sizes[axis]);
    }
    at.ep = (at.dp * this.sizes.sharding + at.sharding) % this.sizes.ep;
    return at;
  }

  // A number from 0 that the ranks of one group along `axis` share.
  group(axis, rank) {
    const at = this.coordinates(rank);
    const append = (number, other) => number * this.sizes[other] + at[other];
    if (axis !== "ep") return RANK_AXES.filter((other) => other !== axis).reduce(append, 0);
    const block = Math.floor((at.dp * this.sizes.sharding + at.sharding) / this.sizes.ep);
    return ["pp", "sp", "tp"].reduce(append, block);
  }
}
