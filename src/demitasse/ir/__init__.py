"""The graph: values, nodes, primitives, and the tracer that records them."""
