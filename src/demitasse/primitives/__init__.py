"""The nodes of a graph, each with its rules for shapes, cost, plan and gradient."""
