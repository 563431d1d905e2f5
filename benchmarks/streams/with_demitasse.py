"""PyTorch is imported only for the cases that go through it, as a user's program would."""

import demitasse as dm
from benchmarks import streams
from benchmarks.streams.requests import TABLE, TABLES, calls, requests
from demitasse.jit import compiler
from demitasse.runtime import cache, counters


def counts():
    """Kernels compiled or loaded, graphs traced and plans made."""
    return compiler.load.cache_info().misses, counters.traces, counters.plans


def ways(case):
    cache.clear()  # So that these calls know of no size but the case's.
    return {"demitasse": _calls(case)}


def _calls(case):
    match case.name:
        case streams.CONVOLUTION:
            return calls(case, lambda x, w: (dm.conv(x, w, padding=1),))
        case streams.PRODUCT:
            return calls(case, lambda x, w: (dm.matmul(x, w),))
        case streams.NUMPY_BAGS:
            return calls(case, _bag_and_gradient)
        case streams.TRAINING:
            return calls(case, _trainer(case))
    if not case.path:
        return _on_tensors(case)
    model = dm.load(case.path)
    return calls(case, lambda **inputs: model.run(inputs).values())


def _bag_and_gradient(table, indices, offsets, grad):
    options = {"offsets": offsets, "sparse_grad": True}
    out, pullback = dm.vjp(dm.embedding_bag, table, indices, "sum", **options)
    return out, pullback(grad)["table"]


def _on_tensors(case):
    import demitasse.torch as dt
    from benchmarks.streams import tensors
    from demitasse.torch import scatter

    def bag(table, indices, offsets):
        return (dt.embedding_bag(table, indices, "sum", offsets=offsets),)

    def sparse_bag(table, indices, offsets):
        return dt.embedding_bag(table, indices, "sum", offsets=offsets, sparse_grad=True)

    def add(x, index, nodes):
        return scatter.scatter(x, index, 0, dim_size=nodes, reduce="sum")

    functions = {
        streams.BAGS: bag,
        streams.TORCH_BAGS: tensors.bag_and_gradient(sparse_bag),
        streams.MOLECULES: tensors.scatter_and_gradient(add),
        streams.SAMPLED: tensors.scatter_and_gradient(add),
        streams.SOFTMAX: lambda x, index, nodes: (scatter.scatter_softmax(x, index, 0, nodes),),
    }
    return tensors.calls(case, functions[case.name])


def _trainer(case):
    from demitasse.caffe2 import install

    install()
    from caffe2.python import workspace

    from examples import caffe2_recommender

    workspace.ResetWorkspace()
    model, _ = caffe2_recommender.build(TABLES, TABLE, width=32, hidden=256)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=list(requests(case)[0]))

    def step(**batch):
        for name, value in batch.items():
            workspace.FeedBlob(name, value)
        workspace.RunNet(model.net.Name())
        return (workspace.FetchBlob("loss").reshape(1),)

    return step
