"""Small ONNX models, written in ONNX's text form."""

import numpy as np
import onnx
from onnx import numpy_helper

import demitasse as dm
from demitasse.ir.randomness import Run
from demitasse.onnx.lowering import lower


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def parsed(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>\n'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return model


def compiled(text, opset=18, **weights):
    return dm.Model(lower(parsed(text, opset, **weights), "net"))


def saved(folder, text, opset=18, **weights):
    onnx.save(parsed(text, opset, **weights), path := folder / "net.onnx")
    return path


def executables(model):
    """All that a model keeps. The last is the newest, or the general one that ran last."""
    kept = [[*x.exact.values(), *x.general[::-1]] for x in model._compiler.cache.values()]
    return [each.executable for variants in kept for each in variants]


def steps_of(model):
    """The kinds of node in the last of those."""
    stages = executables(model)[-1].stages
    return [type(node.primitive).__name__ for stage in stages for node in stage.nodes]


def operators_of(model):
    """As `steps_of`, with each product in place of its epilogue."""
    primitives = [node.primitive for stage in executables(model)[-1].stages for node in stage.nodes]
    return [type(getattr(each, "op", each)).__name__ for each in primitives]


def with_open_sizes(model, inputs):
    """The results and the graph, if every size of every input varies by itself."""
    _, request, define = model._call(inputs, None)
    tracer, made, _ = model._compiler.build(request, define, range(len(request.sizes)))
    with Run(0):
        results = made.executable.run(request)
    return made.assemble(results), tracer.graph


def assert_close(ours, theirs, tolerance=1e-5):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    largest = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)
