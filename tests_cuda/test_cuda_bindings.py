"""`demitasse.torch` on the device: errors, `out=`, settings, and PyTorch's own machinery."""

import re

import numpy as np
import pytest
import torch
from on_device import DEVICE, fetched, placed
from torch._subclasses import FakeTensorMode

import demitasse as dm
import demitasse.torch as dt
from demitasse.cuda import execution
from demitasse.cuda.lowerings import FINDINGS
from demitasse.cuda.presence import IS_INTERPRETED

ROWS = np.ones((4, 2), np.float32)
FAULTS = [
    ("embedding_bag", {"table": ROWS, "indices": np.array([[0, 4]]), "reduce": "sum"}),
    ("embedding_bag", {"table": ROWS, "indices": np.int8([[0, -1]]), "reduce": "max"}),
    ("embedding_bag", {"table": ROWS[:0], "indices": np.int32([[0]]), "reduce": "count"}),
    (
        "embedding_bag",
        {"table": ROWS, "indices": np.uint64([[2**64 - 1]]), "reduce": "sum", "padding_idx": -1},
    ),
    ("segment_reduce", {"data": ROWS, "lengths": np.array([5, -1])}),
    ("segment_reduce", {"data": ROWS, "lengths": np.array([2**62] * 4 + [4])}),
    ("segment_reduce", {"data": ROWS[:, :0], "lengths": np.array([1, 2])}),
    ("segment_reduce", {"data": ROWS, "offsets": np.array([0, 3, 2, 4])}),
    ("segment_reduce", {"data": ROWS, "offsets": np.array([1, 4])}),
    ("segment_reduce", {"data": ROWS, "offsets": np.array([0, 2**63 - 1, -(2**63), 4])}),
    ("segment_reduce", {"data": ROWS, "ids": np.array([0, 2, 1, 3]), "num_segments": 3}),
    ("segment_softmax", {"data": ROWS, "ids": np.array([0, -2, 1, 3]), "ignore_id": -1}),
    ("segment_broadcast", {"values": ROWS, "ids": np.array([4])}),
    ("segment_broadcast", {"values": ROWS, "lengths": np.array([1, 1, -1, 1])}),
    ("segment_top_k", {"data": ROWS, "k": 0, "lengths": np.array([5])}),
    ("reduce_back", {"x": ROWS, "lengths": np.array([0, 1, 2, 3])}),
    ("reduce_padded", {"x": ROWS, "lengths": np.array([0, 1, -1, 2])}),
    (
        "dynamic_partition",
        {"data": ROWS, "partitions": np.array([0, 1, 2, 0]), "num_partitions": 2},
    ),
    ("check_numerics", {"x": np.array([1, np.inf])}),
    ("quantize_rows", {"table": ROWS * [[1], [1], [np.nan], [1]]}),
    ("quantize_rows", {"table": ROWS * [1e6, 1], "bits": 2}),
    ("top_k", {"x": ROWS.astype(np.complex64), "k": 1}),
]


@pytest.mark.parametrize(("name", "arguments"), FAULTS)
def test_bad_input_has_the_cpus_words(name, arguments):
    with pytest.raises(dm.Error) as expected:
        getattr(dm, name)(**arguments)
    with pytest.raises(expected.type, match=f"^{re.escape(str(expected.value))}$"):
        getattr(dt, name)(**placed(arguments))


def test_every_operator_has_a_form():
    """But those for NumPy alone, shards, random draws, the suppression of boxes,
    those that only passes or models make, and fused ones.
    """
    import importlib
    import inspect
    import pkgutil

    from demitasse import primitives

    kinds = {
        kind
        for _, name, _ in pkgutil.walk_packages(primitives.__path__, "demitasse.primitives.")
        if not name.endswith((".draw", ".shards", ".integer_products", ".nibbles"))
        for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)
        if kind.__module__ == name and hasattr(kind, "plan") and hasattr(kind, "shapes")
        if not kind.__name__.startswith("_")
    }
    assert {k.__name__ for k in kinds - {*execution.LOWERINGS, *FINDINGS}} == {
        "SuppressInGroups",
        "Attention",
        "ScatterRows",
        "Recurrence",
        "Rowwise",
        "WithEpilogue",
        "WriteSizes",
        "CheckSparse",
        "Fingerprint",
    }


def test_a_failed_call_leaves_out_and_parameters_as_they_were():
    table, out = placed(ROWS), torch.full((2, 1), 7.0, device=DEVICE).T
    with pytest.raises(dm.Error, match=r"indices\[0, 1\] is 9"):
        dt.embedding_bag(table, placed(np.array([[0, 9]])), "sum", out=out)
    assert out.tolist() == [[7, 7]]
    assert dt.embedding_bag(table, [[0, 1]], "sum", out=out) is out
    assert out.tolist() == [[2, 2]]
    rows, values = placed(np.array([[0, 9]])), placed(ROWS[:2])
    grad = torch.sparse_coo_tensor(rows, values, (4, 2), check_invariants=False, is_coalesced=True)
    with pytest.raises(dm.Error, match=r"sgd: indices\[1\] is 9"):
        dt.optim.sgd(table, grad, lr=1)
    with pytest.raises(dm.Error, match="moment shares memory with param"):
        dt.optim.adagrad(table, table, table, lr=1)
    with pytest.raises(dm.Error, match="its elements may overlap"):
        dt.optim.sgd(table[:1].expand(4, 2), table, lr=1)
    assert table.tolist() == ROWS.tolist()


def test_a_gradient_may_overlap_its_parameter():
    x = torch.arange(6.0, device=DEVICE)
    dt.optim.sgd(x[1:], x[:-1], lr=1)
    assert x.tolist() == [0, 1, 1, 1, 1, 1]


def test_results_are_row_major_and_own_their_memory():
    x = placed(np.ones((3, 1)))
    for y in dt.transpose(x), dt.check_numerics(x), dt.add_n([x]), *dt.top_k(x, 1, axis=0):
        assert y.stride() == torch.empty(y.shape).stride()
        y.zero_()
    assert x.tolist() == [[1]] * 3


def test_a_result_too_large_is_refused():
    with pytest.raises(MemoryError, match=r"segment_reduce: .* too large"):
        dt.segment_reduce(placed(ROWS), ids=[0, 0, 0, 0], num_segments=1 << 50)


def test_prepared_segments_need_one_launch_and_no_check(watched):
    groups, x = dt.Segments.from_ids(placed(np.array([2, 0, 2, 0]))), placed(ROWS)
    for _ in range(2):
        assert dt.segment_reduce(x, segments=groups)[:, 0].tolist() == [2, 0, 2]
    assert [name for _, name, _ in watched] == ["reduce_spans"] * 2
    assert len(groups._copies) == 1


def test_the_same_call_gives_the_same_bits(rng):
    x, ids = placed(rng.normal(size=(300, 4)).astype(np.float32)), placed(rng.integers(0, 3, 300))
    first, second = (fetched(dt.segment_reduce(x, ids=ids)).tobytes() for _ in range(2))
    assert first == second


def test_tensors_must_share_a_device_and_constants_follow_them():
    with FakeTensorMode():
        x, lengths = torch.ones(4, 2, device="cuda"), torch.ones(2, dtype=torch.int64)
        with pytest.raises(dm.Error, match="lengths is on cpu, but data is on cuda:0"):
            dt.segment_reduce(x, lengths=lengths)
        assert dt.reduce_front(x).device == x.device


def test_autocast_chooses_the_dtype_of_products():
    x = placed(ROWS)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert dt.matmul(x, x.T).dtype == torch.bfloat16
        assert dt.reduce_front(x).dtype == torch.float32


def test_the_registered_operators_pass_pytorchs_checks():
    x, ids = placed(ROWS, grad=True), placed(np.array([1, 0, 1, 2]))
    op = torch.ops.demitasse.segment_reduce.default
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(op, (x, None, None, ids), {"num_segments": 3}, test_utils=checks)


def test_compiled_programs_keep_our_calls_out_of_cuda_graphs():
    from torch._inductor.utils import get_first_incompatible_cudagraph_node
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda x: dt.segment_reduce(x, lengths=[1, 3]))(placed(ROWS))
    found = get_first_incompatible_cudagraph_node(graph)
    assert found.target is torch.ops.demitasse.segment_reduce.default


def test_embedding_bag_trains_as_pytorchs_does():
    ours = dt.EmbeddingBag(9, 4, mode="mean", sparse=True, device=DEVICE)
    theirs = torch.nn.EmbeddingBag(9, 4, mode="mean", sparse=True)
    theirs.load_state_dict(ours.state_dict())
    indices, starts = torch.tensor([8, 1, 1, 5, 0]), torch.tensor([0, 3, 3])
    for module in ours, theirs:
        device = module.weight.device
        module(indices.to(device), starts.to(device)).square().sum().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
    torch.testing.assert_close(ours.weight.cpu(), theirs.weight)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_batched_tables_and_an_optimizer_class():
    ours = dt.TableBatchedEmbeddingBag([(9, 4), (3, 2)], None)
    tables = [torch.nn.Parameter(table.detach().clone()) for table in ours.tables]
    indices, offsets = torch.tensor([8, 1, 1, 2, 0]), torch.tensor([0, 3, 5])
    ours.to(DEVICE)(indices.to(DEVICE), offsets.to(DEVICE)).square().sum().backward()
    torch.cat(
        [tables[0][indices[:3]].sum(0), tables[1][indices[3:]].sum(0)]
    ).square().sum().backward()
    dt.optim.Adagrad(ours.parameters(), 0.1, eps=1).step()
    torch.optim.Adagrad(tables, 0.1, eps=1).step()
    torch.testing.assert_close([table.cpu() for table in ours.parameters()], tables)


def test_the_stand_in_for_torch_scatter():
    src, index = (
        placed(np.float32([[2, 0, 1], [5, 7, 7]])),
        placed(np.array([[1, 1, 0], [0, 2, 2]])),
    )
    values, places = dt.scatter.scatter_max(src, index)
    assert (values.tolist(), places.tolist()) == ([[1, 2, 0], [5, 0, 7]], [[2, 0, 3], [0, 3, 1]])


@pytest.mark.skipif(not IS_INTERPRETED, reason="it tests the checks of the interpreter")
def test_a_stray_access_would_be_noticed(monkeypatch):
    from demitasse.cuda import sightings, walks

    monkeypatch.setattr(walks, "copy_of", lambda array, link: sightings.Copy(array.tensor, link))
    with pytest.raises(Exception, match="reaches outside its arrays"):
        dt.embedding_bag(placed(ROWS), placed(np.array([[4]])), "sum")


def test_the_benchmark_runs_and_agrees_with_pytorch(capsys):
    from benchmarks import gpu

    torch.use_deterministic_algorithms(False)  # PyTorch's own ways need atomics.
    only = "weighted, width 16.*power|softmax, width 1,.*even|k 8$"
    gpu.main(["--only", only, "--shrink", str(1 << 20), "--calls", "1"])
    assert len(re.findall(r"^\| .*%", capsys.readouterr().out, re.MULTILINE)) == 3
