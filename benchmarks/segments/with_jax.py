import jax
import jax.numpy as jnp

from benchmarks.segments import inputs


def ways(case):
    if case.bits or (case.is_bag and case.backward and not case.in_cache):
        return {}  # JAX has no quantized tables, and its gradient would be a dense gigabyte.
    x = inputs(case)
    reduce, is_sorted = case.work.split()[-1], not case.work.startswith("unsorted")
    options = {
        "num_segments": case.segments,
        "indices_are_sorted": is_sorted,
        "mode": "promise_in_bounds",
    }

    def take(array, indices):
        return array.at[indices].get(mode="promise_in_bounds")

    def forward(leaves, ids, indices, lengths):
        rows = take(leaves[0], indices) if case.is_bag else leaves[0]
        if case.work == "bag weighted":
            rows = rows * leaves[1][:, None]
        if reduce == "max":
            return jax.ops.segment_max(rows, ids, **options)
        if reduce not in ("logsumexp", "softmax"):
            sums = jax.ops.segment_sum(rows, ids, **options)
            return sums / lengths[:, None] if reduce == "mean" else sums
        peak = jax.lax.stop_gradient(jax.ops.segment_max(rows, ids, **options))
        shifted = jnp.exp(rows - take(peak, ids))
        sums = jax.ops.segment_sum(shifted, ids, **options)
        return shifted / take(sums, ids) if reduce == "softmax" else jnp.log(sums) + peak

    @jax.jit
    def step(leaves, grad, *others):
        if not case.backward:
            return (forward(leaves, *others),)
        out, pullback = jax.vjp(lambda leaves: forward(leaves, *others), leaves)
        return out, *pullback(grad)[0]

    leaves = [x.data, x.weights] if case.work == "bag weighted" else [x.data]
    leaves, grad, ids, sets = jax.device_put((leaves, x.grad, x.ids, x.indices or [None]))
    lengths = jnp.diff(x.offsets).astype(jnp.float32)
    return {
        "jit": lambda r: jax.block_until_ready(
            step(leaves, grad, ids, sets[r % len(sets)], lengths)
        )
    }
