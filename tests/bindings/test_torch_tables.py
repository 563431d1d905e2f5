"""`TableBatchedEmbeddingBag`, against PyTorch's functions in float64 and against FBGEMM."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import demitasse as dm
import demitasse.torch as dt
from demitasse.runtime.cache import counters

#: One row, and one, two and three passes of the sort; widths with a tail, and of several tiles.
SHAPES = [(1, 16), (50, 5), (3000, 16), (9, 150), (70_000, 5)]
SMALL = [(7, 16), (40, 16)]
OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(shapes, batch, longest=6):
    lengths = torch.randint(longest, (len(shapes), batch))
    parts = [
        (torch.rand(int(n)) ** 3 * rows).long()
        for (rows, _), n in zip(shapes, lengths.sum(1), strict=True)
    ]
    return torch.cat(parts), functional.pad(lengths.ravel().cumsum(0), (1, 0))


def pooled(tables, indices, offsets, weights=None, mode="sum"):
    batch, parts = (len(offsets) - 1) // len(tables), []
    for number, table in enumerate(tables):
        bounds = offsets[number * batch : (number + 1) * batch + 1]
        span, lengths = slice(bounds[0], bounds[-1]), bounds.diff()
        rows = table[indices[span]] * (1 if weights is None else weights[span, None])
        bags = torch.arange(batch).repeat_interleave(lengths)
        total = table.new_zeros(batch, table.shape[1]).index_add(0, bags, rows)
        parts.append(total / lengths.clamp(min=1)[:, None] if mode == "mean" else total)
    return torch.cat(parts, 1)


def doubled(tensors):
    return [x.detach().double().clone().requires_grad_() for x in tensors]


class Reference:
    def __init__(self, bags):
        self.bags, self.tables, self.steps = bags, doubled(bags.tables), 0
        self.first, self.second = ([torch.zeros_like(x) for x in self.tables] for _ in range(2))

    def step(self, indices, offsets, grad, weights=None):
        """The result, and the weights' gradient."""
        bags, self.steps = self.bags, self.steps + 1
        leaves = [] if weights is None else doubled([weights])
        out = pooled(self.tables, indices, offsets, *leaves, mode=bags.mode)
        grads = torch.autograd.grad(out, self.tables + leaves, grad.double())
        starts = offsets[:: len(grad)]
        for n, (table, first, second) in enumerate(
            zip(self.tables, self.first, self.second, strict=True)
        ):
            rows = indices[starts[n] : starts[n + 1]].unique()
            slope = grads[n][rows] + bags.weight_decay * table.data[rows]
            if bags.optimizer == "adam":
                beta1, beta2 = bags.betas
                first[rows] = first[rows].lerp(slope, 1 - beta1)
                second[rows] = second[rows].lerp(slope**2, 1 - beta2)
                root = (second[rows] / (1 - beta2**self.steps)).sqrt()
                slope = first[rows] / (1 - beta1**self.steps) / (root + bags.eps)
            elif bags.optimizer != "sgd":
                squares = slope**2
                second[rows] += squares if bags.optimizer == "adagrad" else squares.mean(1, True)
                slope = slope / (second[rows].sqrt() + bags.eps)
            table.data[rows] -= bags.lr * slope
        return out, grads[-1] if leaves else None


def assert_near(ours, theirs, tolerance=2e-5):
    assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=False)


def train(bags, reference, shapes, batch, is_weighted=False, longest=6):
    indices, offsets = draw(shapes, batch, longest)
    weights = torch.randn(len(indices), requires_grad=True) if is_weighted else None
    out = bags(indices, offsets, weights)
    out.backward(grad := torch.randn_like(out))
    expected, weights_grad = reference.step(indices, offsets, grad, weights)
    assert_near(out, expected, 1e-4)
    if is_weighted:
        assert_near(weights.grad, weights_grad, 1e-4)
    assert_near([*bags.tables], reference.tables, 1e-4)


def step(bags, batch):
    bags(*batch).square().sum().backward()


def assert_equal(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "mode", "is_weighted", "decay"),
    [
        ("sgd", "sum", False, 0),
        ("adagrad", "mean", False, 0),
        ("rowwise_adagrad", "sum", True, 0),
        ("adam", "mean", True, 0.1),
    ],
)
def test_steps(optimizer, mode, is_weighted, decay):
    bags = dt.TableBatchedEmbeddingBag(SHAPES, optimizer, 0.1, 1e-2, mode=mode, weight_decay=decay)
    reference = Reference(bags)
    for batch, longest in (5, 6), (1, 3), (400, 12), (3, 1):
        train(bags, reference, SHAPES, batch, is_weighted, longest)
        bags.lr *= 0.5
    assert all(table.grad is None for table in bags.tables)
    assert bags.steps == 4
    if optimizer != "sgd":
        squares = [x[:, 0] if optimizer == "rowwise_adagrad" else x for x in reference.second]
        assert_near([*[*bags.state.values()][-1]], squares, 1e-3)


def test_each_target(each_target):
    bags = dt.TableBatchedEmbeddingBag([(30, 75)], "rowwise_adagrad")
    train(bags, Reference(bags), [(30, 75)], 9)


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:3])  # FBGEMM has no Adam on a CPU.
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_against_fbgemm(optimizer, mode):
    reason = "needs `pip install --no-deps fbgemm-gpu-cpu==1.8`"
    fb = pytest.importorskip(
        "fbgemm_gpu.split_table_batched_embeddings_ops_training", reason=reason
    )
    shapes = [(20, 16), (3000, 16), (9, 32)]
    ours = dt.TableBatchedEmbeddingBag(shapes, optimizer, lr=0.1, eps=1e-2, mode=mode)
    theirs = fb.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU) for shape in shapes],
        optimizer=fb.OptimType[f"EXACT_{optimizer.upper()}"],
        pooling_mode=fb.PoolingMode[mode.upper()],
        learning_rate=0.1,
        eps=1e-2,
    )
    for table, mine in zip(theirs.split_embedding_weights(), ours.tables, strict=True):
        table.copy_(mine.detach())
    for size in 17, 40:
        batch, grad, found = draw(shapes, size), torch.randn(size, 64), []
        weights = torch.randn(len(batch[0]))
        for bags in ours, theirs:
            # FBGEMM leaves the bag's length out of the gradients of a weighted mean.
            leaves = [weights.clone().requires_grad_()] * (mode == "sum")
            (out := bags(*batch, *leaves)).backward(grad)
            found.append([out, *[x.grad for x in leaves]])
        assert_near(*found)
    assert_near([*ours.tables], theirs.split_embedding_weights())
    if optimizer != "sgd":
        assert_near([*ours.state["moment"]], [x for (x,) in theirs.split_optimizer_states()])


def test_sparse_gradients():
    bags = dt.TableBatchedEmbeddingBag(SHAPES, None, mode="mean")
    bags.tables[1].requires_grad_(False)
    before = copy.deepcopy(bags)
    for size, longest in (300, 9), (4, 4), (2, 1):
        indices, offsets = draw(SHAPES, size, longest)
        weights = torch.randn(len(indices), requires_grad=True)
        *tables, theirs = leaves = doubled([*bags.tables, weights])
        bags.zero_grad()
        (out := bags(indices, offsets, weights)).backward(grad := torch.randn_like(out))
        pooled(tables, indices, offsets, theirs, "mean").backward(grad.double())
        assert bags.tables[1].grad is None
        assert_near(weights.grad, theirs.grad)
        for number in 0, 2, 3, 4:
            found = bags.tables[number].grad
            named = indices[offsets[number * size] : offsets[(number + 1) * size]]
            assert found._indices()[0].tolist() == named.unique().tolist()
            assert_near(found.to_dense(), leaves[number].grad)
    assert_equal(bags, before)


def test_an_optimizer_of_pytorch_moves_the_tables_that_are_read():
    ours, theirs = (dt.TableBatchedEmbeddingBag(SMALL, x, lr=0.01) for x in ("sgd", None))
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.01)
    theirs.load_state_dict(ours.state_dict(), strict=False)
    for batch in draw(SMALL, 5), draw(SMALL, 6):
        optimizer.zero_grad()
        step(ours, batch), step(theirs, batch), optimizer.step()
    assert_near(ours(*batch), theirs(*batch))


@pytest.mark.parametrize(
    ("dtype", "start", "gap"),
    [(torch.float16, 1, 2**-11), (torch.bfloat16, -1, 2**-7), (torch.float16, 2**-16, 2**-24)],
)
def test_small_steps_on_halves_add_up(dtype, start, gap):
    bags = dt.TableBatchedEmbeddingBag([(257, 16)], "sgd", lr=gap / 20, dtype=dtype)
    table = bags.tables[0].data.fill_(start)
    for _ in range(100):
        out = bags(torch.arange(256), torch.arange(257))
        out.backward(torch.ones(256, 16) * (torch.arange(16) > 0))
    assert (out.dtype, table.dtype) == (torch.float32, dtype)
    moved = (start - table.double()) / gap
    assert not moved[256].any()
    assert not moved[:, 0].any()
    # Binomial: 100 tries with a chance of 1 in 20, for each element apart.
    assert abs(moved[:256, 1:].mean() - 5) < 0.15
    assert abs(moved[:256, 1:].var(0).mean() - 4.75) < 0.5
    assert abs(moved[:256, 1:].var(1).mean() - 4.75) < 0.5


def test_halves_that_are_not_finite_stay_so():
    bags = dt.TableBatchedEmbeddingBag([(1, 16)], "sgd", dtype=torch.bfloat16)
    row = torch.tensor([[torch.nan, torch.inf, -torch.inf, 0]]).repeat(1, 4).bfloat16()
    bags.tables[0].data.copy_(row)
    bags(torch.tensor([0]), torch.tensor([0, 1])).backward(torch.zeros(1, 16))
    assert_close(bags.tables[0].data, row, equal_nan=True)


def test_same_bits_on_any_threads(threads):
    first = dt.TableBatchedEmbeddingBag(SMALL, dtype=torch.bfloat16)
    second, batch = copy.deepcopy(first), draw(SMALL, 3000)
    for count, bags in (1, first), (3, second):
        threads(count)
        step(bags, batch)
    assert first.state["moment"][1].dtype == torch.float32
    assert_equal(first, second)


def test_no_step_is_lost_among_threads():
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL, "sgd", lr=1), draw(SMALL, 200)
    for table in bags.tables:
        torch.nn.init.zeros_(table)
    pooled(tables := doubled(bags.tables), *batch).sum().backward()

    def train(_):
        bags(*batch, torch.ones(len(batch[0]), requires_grad=True)).sum().backward()

    with ThreadPoolExecutor(3) as pool:
        [*pool.map(train, range(300))]
    assert bags.steps == 300
    assert_near([*bags.tables], [-300 * x.grad for x in tables], 0)


def test_new_sizes_and_rates_build_nothing():
    bags = dt.TableBatchedEmbeddingBag(SMALL, "adam")
    for size in 10, 20, 30, 2000, 3, 517:
        before = counters.traces, counters.plans
        step(bags, draw(SMALL, size))
        bags.lr *= 0.9
        assert size <= 30 or (counters.traces, counters.plans) == before


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def loaded(bags, **options):
    fresh = dt.TableBatchedEmbeddingBag(SMALL, "adam")
    fresh.load_state_dict(saved_and_loaded(bags.state_dict()), **options)
    return fresh


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        saved_and_loaded,
        loaded,
        lambda bags: loaded(bags, assign=True),
        lambda bags: pickle.loads(pickle.dumps(bags)),
        lambda bags: copy.deepcopy(bags).double().float(),
        lambda bags: copy.deepcopy(copy.deepcopy(bags).share_memory()),
    ],
)
def test_a_copy_trains_alike_and_apart(clone):
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL, "adam"), draw(SMALL, 8)
    step(bags, batch)
    pending = bags(*batch, torch.ones(len(batch[0]), requires_grad=True))
    other, before = clone(bags), bags.tables[1].clone()
    step(other, batch)
    assert torch.equal(bags.tables[1], before)
    assert not torch.equal(other.tables[1], before)
    step(bags, batch)
    assert_equal(bags, other)
    del pending


class Subclass(dt.TableBatchedEmbeddingBag):
    pass


@pytest.mark.parametrize("kind", [dt.TableBatchedEmbeddingBag, Subclass])
def test_what_is_sent_to_a_process_trains_the_same_tables(kind):
    bags, batch = kind(SMALL), draw(SMALL, 8)
    alone, sent = copy.deepcopy(bags), pickle.loads(ForkingPickler.dumps(bags))
    for each in sent, bags, sent:
        step(each, batch), step(alone, batch)
    assert_equal(bags, alone)


def test_each_table_is_saved_once():
    bags = dt.TableBatchedEmbeddingBag([(1000, 16)] * 8, "rowwise_adagrad")
    assert len(pickle.dumps(bags)) < 1.1 * 8 * 1000 * 17 * 4
    names = [f"{name}.{n}" for name in ("tables", "state.moment") for n in range(8)]
    assert [*bags.state_dict()] == ["steps", *names]


def test_conversions():
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL), draw(SMALL, 8)
    step(bags, batch)
    moment = bags.state["moment"][0].clone()
    assert bags.bfloat16().tables[0].dtype == torch.bfloat16
    assert_close(bags.state["moment"][0], moment, rtol=0, atol=0)
    assert_near(bags(*batch), pooled(doubled(bags.tables), *batch))
    bags.output_dtype = torch.bfloat16
    assert bags(*batch).dtype == torch.bfloat16
    bags.output_dtype = None
    assert_close(bags.double()(*batch), pooled(bags.tables, *batch), rtol=1e-13, atol=1e-13)
    step(bags.share_memory(), batch)
    assert all(x.is_shared() for x in bags.state_dict().values())
    assert bags.to("meta")(*[x.to("meta") for x in batch]).shape == (8, 32)
    with torch.device("meta"):
        assert dt.TableBatchedEmbeddingBag([(1 << 30, 1 << 10)]).state["moment"][0].is_meta
    bags.float().to_empty(device="cpu").reset_parameters()
    train(bags, Reference(bags), SMALL, 5)


def test_a_conversion_between_the_passes():
    ours, batch = dt.TableBatchedEmbeddingBag(SMALL), draw(SMALL, 8)
    theirs, loss = copy.deepcopy(ours), ours(*batch).square().sum()
    ours.double()
    loss.backward()
    step(theirs, batch)
    assert_near(ours.state_dict(), theirs.state_dict())


def test_replaced_tables():
    bags = dt.TableBatchedEmbeddingBag(SMALL)
    bags.tables[0] = torch.nn.Parameter(torch.randn(16, 7).T)
    bags.tables[1].data = torch.randn(40, 16)
    train(bags, Reference(bags), SMALL, 5)
    bags.tables[0].data = torch.randn(6, 16)
    with pytest.raises(dm.Error, match=r"tables\[0\] has shape \(6, 16\), but must have shape \(7"):
        bags(*draw(SMALL, 2))


def test_frozen_tables_and_no_grad():
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL).eval(), draw(SMALL, 8)
    before = copy.deepcopy(bags)
    for context in torch.no_grad, torch.inference_mode:
        with context():
            out = bags(*batch)
        assert not out.requires_grad
        assert_near(out, pooled(bags.tables, *batch))
    assert not bags.requires_grad_(False)(*batch).requires_grad
    step(bags, (*batch, weights := torch.ones(len(batch[0]), requires_grad=True)))
    assert weights.grad.any()
    assert_equal(bags, before)
    bags.tables[1].requires_grad_()
    step(bags, batch), step(before, batch)
    assert torch.equal(bags.tables[1], before.tables[1])
    assert not bags.state["moment"][0].any()


def test_two_lookups_from_refilled_buffers():
    """Each takes its own step, and the weights' gradient is from the rows that it saw."""
    bags = dt.TableBatchedEmbeddingBag(SMALL, lr=0.5)
    reference, original = Reference(bags), doubled(bags.tables)
    buffers, lookups = [torch.zeros(200, dtype=torch.int32), torch.zeros(13, dtype=torch.int32)], []
    for _ in range(2):
        batch = draw(SMALL, 6)
        weights = torch.randn(len(batch[0]), requires_grad=True)
        views = [buffer[: len(x)].copy_(x) for buffer, x in zip(buffers, batch, strict=True)]
        lookups.append((batch, weights, bags(*views, weights), torch.randn(6, 32)))
    buffers[0].fill_(-1), buffers[1].fill_(10**9)
    sum((out * grad).sum() for *_, out, grad in lookups).backward()
    for batch, weights, _, grad in reversed(lookups):
        reference.step(*batch, grad, weights)
        out = pooled(original, *batch, weights)
        assert_near(weights.grad, torch.autograd.grad(out, weights, grad.double())[0])
    assert_near([*bags.tables], reference.tables)


def test_weights_gradient_after_the_tables_change():
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL, lr=0.5), draw(SMALL, 6)
    weights = torch.randn(len(batch[0]), requires_grad=True)
    loss = bags(*batch, weights).sum()
    first, second = (torch.autograd.grad(loss, weights, retain_graph=x) for x in (True, False))
    assert_close(first, second, rtol=0, atol=0)
    loss = bags(*batch, weights).sum()
    bags.reset_parameters()
    with pytest.raises(dm.Error, match="tables have changed since the forward pass"):
        loss.backward()


def test_strided_arguments_and_an_empty_batch():
    bags = dt.TableBatchedEmbeddingBag(SMALL, "sgd")
    reference, batch = Reference(bags), draw(SMALL, 6)
    indices, offsets = (x.short().repeat_interleave(2)[::2] for x in batch)
    weights = torch.randn(2 * len(indices), dtype=torch.float64)[::2]
    for grad in torch.randn(32, 6).T, torch.randn(6, 40)[:, 3:35], torch.ones(1).expand(6, 32):
        bags(indices, offsets, weights).backward(grad)
        reference.step(*batch, grad, weights)
    out = bags(batch[0][:0], batch[1][:1])
    out.sum().backward()
    assert out.shape == (0, 32)
    assert_near([*bags.tables], reference.tables)


@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([0, 7, 39], [0, 1, 2, 2, 3], r"indices\[1\] is 7, but table 0 has 7 rows"),
        ([40, 1], [0, 0, 0, 1, 2], r"indices\[0\] is 40, but table 1 has 40 rows"),
        ([1, -1], [0, 1, 2], r"indices\[1\] is -1, but table 1 has 40 rows"),
        ([1 << 32], [0, 1, 1], r"is 4294967296, but table 0"),
        ([1, 2], [0, 2, 1, 2, 2], "offsets cannot fall"),
        ([1, 2], [0, 1, 3], r"offsets\[2\] is 3, but indices has 2 entries"),
        ([1, 2], [1, 1, 2], "must start at 0"),
        ([1, 2], [0, 1, 2, 2], r"offsets has 4 entries, but must have 2 \* batch \+ 1"),
        ([[1, 2]], [0, 1, 2], "must be 1-D"),
        ([1.0, 2], [0, 1, 2], "indices has dtype float32"),
    ],
)
def test_bad_input_changes_nothing(indices, offsets, message):
    bags = dt.TableBatchedEmbeddingBag(SMALL)
    before = copy.deepcopy(bags)
    with pytest.raises(dm.Error, match=f"^TableBatchedEmbeddingBag: .*{message}"):
        step(bags, (torch.tensor(indices), torch.tensor(offsets)))
    assert_equal(bags, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": []}, "shapes is empty"),
        ({"shapes": [3, 4]}, "pairs of rows and width"),
        ({"shapes": [(3, 4), (3, 0)]}, "the width of table 1 is 0"),
        ({"optimizer": "lamb"}, "one of sgd, adagrad"),
        ({"mode": "max"}, "one of sum, mean"),
        ({"eps": -1}, "eps is -1"),
        ({"optimizer": "adam", "betas": (0.9, 1)}, "beta2 is 1"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(dm.Error, match=message):
        dt.TableBatchedEmbeddingBag(**{"shapes": SMALL} | options)


def test_bad_rate_or_weights_change_nothing():
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL), draw(SMALL, 3)
    before, bags.lr = copy.deepcopy(bags), float("nan")
    with pytest.raises(dm.Error, match="lr is nan"):
        step(bags, batch)
    with pytest.raises(dm.Error, match=r"per_sample_weights has shape \(1,\)"):
        bags(*batch, torch.ones(1))
    assert_equal(bags, before)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler's own, at any break.
def test_in_a_compiled_model():
    ours, graphs = dt.TableBatchedEmbeddingBag(SMALL), []
    theirs = copy.deepcopy(ours)

    def loss(bags, indices, offsets, weights):
        return bags(indices, offsets, weights.sigmoid()).tanh().sum()

    compiled = torch.compile(loss, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    for size in 5, 9, 14:
        batch = draw(SMALL, size)
        weights = torch.randn(len(batch[0]), requires_grad=True)
        found = torch.autograd.grad(compiled(ours, *batch, weights), weights)
        assert_close(found, torch.autograd.grad(loss(theirs, *batch, weights), weights))
    assert_equal(ours, theirs)
    assert ours.steps == 3
    assert len(graphs) == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("route", ["export", "strict export", "trace"])
def test_a_program_looks_up(route):
    bags = dt.TableBatchedEmbeddingBag(SMALL, mode="mean", dtype=torch.bfloat16)
    first, second = ((*x, torch.rand(len(x[0]))) for x in (draw(SMALL, 4), draw(SMALL, 7)))
    if route == "trace":
        program = torch.jit.trace(bags, first)
    else:
        count, batch = torch.export.Dim("count"), torch.export.Dim("batch", min=2)
        sizes = {0: count}, {0: 2 * batch + 1}, {0: count}
        options = {"dynamic_shapes": sizes, "strict": route != "export"}
        program = torch.export.export(bags, first, **options).module()
    assert_near(program(*second), bags(*second))
    for index in -1, 7:
        second[0][0] = index
        with pytest.raises((dm.Error, RuntimeError), match=r"indices\[0\]"):
            program(*second)


def test_transforms_take_no_steps():
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL), draw(SMALL, 5)
    weights = torch.randn(len(batch[0]))
    slopes = torch.func.grad(lambda weights: bags(*batch, weights).sum())
    with pytest.raises(dm.Error, match="takes steps only on the CPU or a CUDA device, outside"):
        slopes(weights)
    bags.requires_grad_(False)
    expected = torch.func.grad(lambda weights: pooled(bags.tables, *batch, weights).sum())(weights)
    assert_near(slopes(weights), expected)


@pytest.mark.parametrize("optimizer", [None, "adam"])
def test_a_functional_call_uses_the_given_tensors_in_both_passes(optimizer):
    bags, other = (dt.TableBatchedEmbeddingBag(SMALL, optimizer) for _ in range(2))
    before, twin, batch = copy.deepcopy(bags), copy.deepcopy(other), draw(SMALL, 5)
    weights = torch.randn(len(batch[0]), requires_grad=True)
    out = torch.func.functional_call(bags, other.state_dict(keep_vars=True), (*batch, weights))
    found = [torch.autograd.grad(x.sum(), weights) for x in (out, twin(*batch, weights))]
    assert_close(*found, rtol=0, atol=0)
    assert_equal(other, twin)
    assert_equal(bags, before)


def test_tables_that_were_pruned_or_transposed():
    shapes = [(16, 16)] * 2
    bags, batch = dt.TableBatchedEmbeddingBag(shapes), draw(shapes, 5)
    prune.l1_unstructured(bags.tables, "0", 0.5)
    with pytest.raises(dm.Error, match="2 parameters, with no pruning"):
        bags(*batch)
    prune.remove(bags.tables, "0")
    assert_near(bags(*batch), pooled(bags.tables, *batch))
    bags.tables[1].data = bags.tables[1].data.T
    assert_near(bags(*batch), pooled(bags.tables, *batch))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_a_lookup_only_on_the_same_rows(is_reentrant):
    ours, batch = dt.TableBatchedEmbeddingBag(SMALL, lr=0.5), draw(SMALL, 5)
    theirs, scale = copy.deepcopy(ours), torch.ones([], requires_grad=True)

    def loss():
        return checkpoint(lambda x: x * ours(*batch).square(), scale, use_reentrant=is_reentrant)

    for _ in range(2):
        loss().sum().backward()
        step(theirs, batch)
    assert_equal(ours, theirs)
    with pytest.raises(dm.Error, match="a checkpoint repeats a lookup"):
        (loss() + loss()).sum().backward()
    loss().sum().backward()


def test_dense_gradients_can_be_clipped():
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL, None, sparse=False), draw(SMALL, 5)
    step(bags, batch)
    pooled(tables := doubled(bags.tables), *batch).square().sum().backward()
    assert_near(*[torch.nn.utils.clip_grad_norm_(x, 1) for x in (bags.parameters(), tables)])
    assert_near([x.grad for x in bags.tables], [x.grad for x in tables])
    with pytest.raises(dm.Error, match="sparse is False, but 'adagrad' gives"):
        dt.TableBatchedEmbeddingBag(SMALL, sparse=False)


@pytest.mark.filterwarnings("ignore:`torch.jit.script")  # Forward mode loads TorchScript.
def test_tangents_are_right_and_second_gradients_are_refused():
    bags, batch = dt.TableBatchedEmbeddingBag(SMALL, None), draw(SMALL, 5)
    weights, tangent = torch.randn(2, len(batch[0]))
    with forward_ad.dual_level():
        out = bags(*batch, forward_ad.make_dual(weights, tangent))
        assert_near(forward_ad.unpack_dual(out).tangent, pooled(bags.tables, *batch, tangent))
    loss = bags(*batch, weights.requires_grad_()).sum()
    (slopes,) = torch.autograd.grad(loss, weights, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (slopes * weights).sum().backward()


def test_a_module_that_is_assigned_the_state_of_another_counts_its_own_steps():
    first, second = (dt.TableBatchedEmbeddingBag([(5, 4), (3, 4)], "adam") for _ in range(2))
    second.load_state_dict(first.state_dict(), assign=True)
    for bags in second, first, second, first:
        bags(torch.tensor([1, 2]), torch.tensor([0, 1, 2])).square().sum().backward()
    assert first.steps == second.steps == 2
    torch.testing.assert_close([*first.tables], [*second.tables], rtol=0, atol=0)
