"""A training loop in which PyTorch's threads and ours take turns on the same cores.

Each layer of a graph convolution net is a dense part, which PyTorch runs, and a mean over
neighbours, which we run. Each part, forward and backward, is timed inside the loop, and again by
itself while the other pool sleeps. A ratio of 1 means that the other pool costs it nothing.
"""

import statistics
import time

import torch

import demitasse.torch as dt
from benchmarks.bindings.graphs import normal, power_law

WIDTH, LAYERS, ROUNDS, ROUND_SECONDS = 64, 3, 5, 0.3


class Net:
    """Its parts are differentiated one by one, so that each has a time of its own."""

    def __init__(self, edges):
        self.graph = power_law(edges // 10, edges)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.optimizer = torch.optim.SGD(self.layers.parameters(), 1e-3)
        self.x, self.wanted = (normal(self.graph.nodes, WIDTH, seed=seed) for seed in (1, 2))

    def mean(self, x):
        return dt.segment_reduce(x, "mean", indices=self.graph.sources, offsets=self.graph.offsets)

    def step(self, owners):
        """The seconds that each owner's parts take. Those of any other owner are left out."""
        parts = []
        for layer in self.layers:
            parts += [("PyTorch", lambda x, layer=layer: layer(x).tanh()), ("ours", self.mean)]
        seconds, x, done = dict.fromkeys(owners, 0.0), self.x, []

        def timed(owner, function, *arguments):
            start = time.perf_counter()
            result = function(*arguments)
            seconds[owner] += time.perf_counter() - start
            return result

        for owner, part in parts:
            if owner in owners:
                given = x.detach().requires_grad_()
                done.append((owner, given, x := timed(owner, part, given)))
        grad = self.wanted
        for owner, given, result in reversed(done):
            timed(owner, result.backward, grad)
            grad = given.grad
        if "PyTorch" in owners:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return seconds

    def median_seconds(self, *owners):
        time.sleep(0.25)  # Longer than any pool spins.
        steps, end = [], time.perf_counter() + ROUND_SECONDS
        while len(steps) < 3 or time.perf_counter() < end:
            steps.append(self.step(owners))
        return {owner: statistics.median(step[owner] for step in steps) for owner in owners}


def report():
    print("\n| Edges | PyTorch's part alone | In the loop | Ours alone | In the loop |")
    print("|--:|--:|--:|--:|--:|")
    for edges in 10_000, 100_000, 1_000_000:
        net, owners, cells = Net(edges), ("PyTorch", "ours"), []
        net.step(owners)
        rounds = [
            (
                net.median_seconds("PyTorch") | net.median_seconds("ours"),
                net.median_seconds(*owners),
            )
            for _ in range(ROUNDS)
        ]
        for owner in owners:
            alone, shared = (statistics.median(each[i][owner] for each in rounds) for i in (0, 1))
            cells += [f"{alone * 1e3:.2f} ms", f"{shared / alone:.2f}x as long"]
        print(f"| {edges:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    report()
