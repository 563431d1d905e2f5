"""Databases of both kinds: writing, reading in batches, checkpoints in them, and damage."""

import mmap
import os
import re
import signal
import struct
import subprocess
import sys
import threading

import lmdb
import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, utils, workspace
from caffe2.python.predictor import mobile_exporter

import demitasse as dm
from demitasse.caffe2.runtime.databases import Database
from demitasse.caffe2.runtime.readers import Order, Reader

Mode = core.C.Mode
both_kinds = pytest.mark.parametrize("kind", ["minidb", "lmdb"])
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "samples"


def record(*arrays):
    protos = [utils.NumpyArrayToCaffe2Tensor(np.asarray(x)) for x in arrays]
    return caffe2_pb2.TensorProtos(protos=protos).SerializeToString()


def samples(count):
    return [record(np.float32([n, -n]), np.int32(n)) for n in range(count)]


def write(kind, path, values, mode=Mode.new, first=0):
    transaction = core.C.create_db(kind, str(path), mode).new_transaction()
    for number, value in enumerate(values, first):
        transaction.put(f"key{number:03}", value)


def contents(kind, path):
    cursor, found = core.C.create_db(kind, str(path), Mode.read).new_cursor(), {}
    while cursor.valid():
        found[cursor.key()] = cursor.value()
        cursor.next()
    return found


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def open_reader(kind, path, **arguments):
    run("CreateDB", [], "reader", db=str(path), db_type=kind, **arguments)


def labels(size):
    run("TensorProtosDBInput", "reader", ["x", "label"], batch_size=size)
    return workspace.FetchBlob("label").tolist()


@both_kinds
def test_write_adds_and_new_starts_afresh(kind, path):
    values = [b"%d" % n * 9000 for n in range(70)]
    write(kind, path, values[:50], Mode.write)
    write(kind, path, values[50:], Mode.write, first=50)
    assert contents(kind, path) == {b"key%03d" % n: x for n, x in enumerate(values)}
    db = core.C.create_db(kind, str(path), Mode.new)
    (transaction := db.new_transaction()).put(b"only", "one")
    with pytest.raises(RuntimeError, match="0 "):
        transaction.put("", "no key")
    db.close()
    assert contents(kind, path) == {b"only": b"one"}
    with pytest.raises(RuntimeError, match="closed"):
        transaction.put("late", "lost")


def test_a_minidb_has_caffe2s_bytes(path):
    write("minidb", path, [b"abc"])
    assert path.read_bytes() == struct.pack("<ii", 6, 3) + b"key000abc"


@both_kinds
def test_batches_go_round(kind, path):
    write(kind, path, samples(5))
    model = model_helper.ModelHelper("reading")
    brew.db_input(model, ["x", "label"], 3, str(path), kind)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    for step in range(7):
        workspace.RunNet(model.net)
        wanted = np.arange(3 * step, 3 * step + 3, dtype=np.int32) % 5
        np.testing.assert_array_equal(workspace.FetchBlob("label"), wanted, strict=True)
        assert workspace.FetchBlob("x").tolist() == [[n, -n] for n in wanted]
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNet(model.net)
    assert workspace.FetchBlob("label").tolist() == [0, 1, 2]


@both_kinds
def test_shards_and_operators_that_share_a_reader_lose_no_record(kind, path):
    write(kind, path, samples(10))
    open_reader(kind, path, num_shards=3, shard_id=1)
    assert [labels(n) for n in (2, 2, 2, 0, 4, 2)] == [
        [1, 4],
        [7, 1],
        [4, 7],
        1,
        [4, 7, 1, 4],
        [7, 1],
    ]
    open_reader(kind, path, num_shards=20, shard_id=10)
    with pytest.raises(RuntimeError, match="no records for shard 10"):
        labels(1)


def test_a_net_that_makes_its_own_reader_goes_on(path):
    write("minidb", path, samples(9))
    net = core.Net("whole")
    reader = net.CreateDB([], "reader", db=str(path), db_type="minidb")
    net.TensorProtosDBInput(reader, ["x", "label"], batch_size=2)
    workspace.CreateNet(net)
    workspace.RunNet(net, 3)
    assert workspace.FetchBlob("label").tolist() == [4, 5]


def test_later_batches_are_decoded_unasked(path):
    write("minidb", path, [b"0", b"1", b"2", b"3"])
    reader, reached = Reader(Database("minidb", path)), threading.Event()

    def decode(value, use):
        if value == b"3":
            reached.set()
        return [np.array(int(value))]

    assert [reader.take(Order("key", 1, decode))[0].item() for _ in range(2)] == [0, 1]
    assert reached.wait(60)


@both_kinds
def test_a_saved_reader_goes_on_at_the_first_unused_record(kind, path):
    write(kind, path, samples(20))
    open_reader(kind, path, num_shards=2)
    assert [labels(2) for _ in range(3)][-1] == [8, 10]
    place = {"db": f"{path}.saved", "db_type": kind, "absolute_path": 1}
    run("Save", "reader", [], **place)
    serialized = workspace.SerializeBlob("reader")
    workspace.ResetWorkspace()
    run("Load", [], "reader", **place)
    assert labels(5) == [12, 14, 16, 18, 0]
    workspace.DeserializeBlob("reader", serialized)
    assert labels(1) == [12]
    theirs = caffe2_pb2.DBReaderProto.FromString(
        caffe2_pb2.BlobProto.FromString(serialized).content
    )
    assert (theirs.source, theirs.key) == (str(path), "key012" if kind == "lmdb" else "")


def test_a_reader_that_caffe2_saved_seeks_its_key(path):
    write("lmdb", path, samples(5))
    state = caffe2_pb2.DBReaderProto(source=str(path), db_type="lmdb", key="key003")
    blob = caffe2_pb2.BlobProto(type="DBReader", content=state.SerializeToString())
    workspace.DeserializeBlob("reader", blob.SerializeToString())
    assert labels(3) == [3, 4, 0]


def test_the_program_may_use_the_lmdb_package_too(path):
    with lmdb.open(str(path)) as environment:
        with environment.begin(write=True) as writing:
            for number, value in enumerate(samples(4)):
                writing.put(b"%d" % number, value)
        open_reader("lmdb", path)
        assert labels(3) + labels(3) == [0, 1, 2, 3, 0, 1]
    with lmdb.open(str(path)) as environment:
        assert environment.stat()["entries"] == 4
    assert labels(2) == [2, 3]


FORKER = """
import os, sys
from demitasse.caffe2.python import core, workspace
workspace.RunOperatorOnce(core.CreateOperator("CreateDB", [], "r", db=sys.argv[1], db_type="lmdb"))
def take():
    workspace.RunOperatorOnce(core.CreateOperator("TensorProtosDBInput", "r", ["x", "label"]))
    return workspace.FetchBlob("label").item()
pending = core.C.create_db("minidb", sys.argv[1] + ".log", core.C.Mode.new).new_transaction()
pending.put("once", "only")
take(), take()
if os.fork():
    os.wait()
print([take() for _ in range(4)], flush=True)
"""


@posix
def test_a_forked_child_reads_on_and_both_exit(path):
    write("lmdb", path, samples(5))
    ended = subprocess.run([sys.executable, "-c", FORKER, path], capture_output=True, timeout=100)
    assert (ended.returncode, ended.stdout) == (0, b"[2, 3, 4, 0]\n" * 2), ended.stderr
    assert path.with_suffix(".log").read_bytes() == struct.pack("<ii", 4, 4) + b"onceonly"


@both_kinds
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"\xff\xff", "Error parsing"),
        (record(np.float32([1, 2])), "1 tensors, for 2 outputs"),
        (record(np.float32([1]), np.int32(1)), r"float32 \(1,\) for output 0"),
    ],
)
def test_a_bad_record_is_named_when_its_batch_is_due(kind, path, bad, message):
    write(kind, path, [*samples(7), bad])
    open_reader(kind, path)
    assert [labels(2) for _ in range(3)][-1] == [4, 5]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"samples.*record 7 \(b'key007'\).*{message}"):
            labels(2)
        assert workspace.FetchBlob("label").tolist() == [4, 5]


def test_a_cut_minidb_is_read_up_to_the_cut(path):
    write("minidb", path, samples(4))
    path.write_bytes(path.read_bytes()[:-1])
    open_reader("minidb", path)
    assert [labels(1) for _ in range(3)] == [[0], [1], [2]]
    for use in lambda: labels(1), lambda: write("minidb", path, [b"more"], Mode.write):
        with pytest.raises(RuntimeError, match=r"samples.*record 3 \(b'key003'\) is cut short"):
            use()


def test_a_cut_or_damaged_lmdb_is_an_error_and_no_crash(path):
    write("lmdb", path, [bytes(3000)] * 20)
    with lmdb.open(str(path)) as environment:  # On Windows, unused pages follow.
        used = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    whole = (path / "data.mdb").read_bytes()[:used]
    cuts = [whole[:size] for size in (0, 100, 5000, 8192, len(whole) // 2, len(whole) - 1)]
    # The first node of the first page of records is said to lie far beyond it.
    node = whole.index(b"key000") // mmap.PAGESIZE * mmap.PAGESIZE + 17
    for data in *cuts, whole[:node] + b"\xff" + whole[node + 1 :]:
        (path / "data.mdb").write_bytes(data)
        with pytest.raises(RuntimeError, match=r"cannot read .*samples"):
            contents("lmdb", path)


@pytest.mark.parametrize("version", [0, 1])
def test_damage_to_an_lmdb_names_the_first_record_that_it_touches(path, version):
    with lmdb.open(str(path), lib_version=version) as environment:
        size = environment.stat()["psize"]
        with environment.begin(write=True) as writing:
            for n in range(60):
                writing.put(b"key%02d" % n, b"long" * size if n == 41 else b"v" * (size // 10))
    whole = (path / "data.mdb").read_bytes()
    node, own = re.search(rb"key30.?vvv", whole).start(), whole.index(b"long")
    leaf = node // size * size
    first = min(map(int, re.findall(rb"key(\d\d).?vvv", whole[leaf : leaf + size])))

    def changed(place):
        return whole[:place] + b"\xff\xff" + whole[place + 2 :]

    # The size of a key, the numbers of a leaf and of a value's own page, and a cut in that value.
    cases = [changed(node - 2), changed(leaf), changed(own // size * size), whole[: own + size]]
    for time, (data, number) in enumerate(zip(cases, [30, first, 41, 41], strict=True)):
        (path / "data.mdb").write_bytes(data)
        os.utime(path / "data.mdb", (time, time))
        place = f"at record {number}, after the key b'key{number - 1:02}'"
        with pytest.raises(RuntimeError, match=f"samples.*{place}"):
            contents("lmdb", path)


def test_an_lmdb_with_a_wrong_number_or_index_is_never_read_short(path):
    values = [bytes(200)] * 100
    for first in 0, 40, 80:
        write("lmdb", path, values[first : first + 40], Mode.write, first)
    whole = (path / "data.mdb").read_bytes()
    number = whole.index(struct.pack("=I", 0xBEEFC0DE)) + 128
    changes = [(number, 4), (number + 1, 1), (number + mmap.PAGESIZE, 2)]
    # A key of the index is the only one that no value follows.
    changes += [(key.end() - 2, 1) for key in re.finditer(rb"key0\d\d(?!\0{200})", whole)]
    for time, (place, bit) in enumerate(changes):
        (path / "data.mdb").write_bytes(
            whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :]
        )
        os.utime(path / "data.mdb", (time, time))
        try:
            outcome = len(contents("lmdb", path))
        except RuntimeError as error:
            outcome = re.search("samples.*is damaged", str(error)) and "refused"
        assert outcome in (100, "refused")


def test_a_compacted_lmdb_is_sound(path, tmp_path):
    write("lmdb", path, [b"a"])
    write("lmdb", path, [b"b"], Mode.write, 1)
    (copy := tmp_path / "copy").mkdir()
    with lmdb.open(str(path)) as environment:
        environment.copy(str(copy), compact=True)
    assert contents("lmdb", copy) == {b"key000": b"a", b"key001": b"b"}


@pytest.mark.parametrize(
    ("kind", "message"),
    [("minidb", "No such"), ("lmdb", "No such|not f[io]u?nd"), ("leveldb", "compatibility")],
)
def test_a_database_that_cannot_be_opened(kind, path, message):
    with pytest.raises(RuntimeError, match=message):
        open_reader(kind, path)
    assert not path.exists()


@both_kinds
def test_checkpoints_are_numbered_and_load_through_a_reader(kind, tmp_path):
    workspace.ResetWorkspace(str(tmp_path))
    for step in range(1, 5):
        workspace.blobs.update({"iter": np.int64([step]), "a": np.full(12, step, np.float32)})
        run("Checkpoint", ["iter", "a"], [], db="100%%_%03lld", db_type=kind, every=2, chunk_size=1)
    assert sorted(os.listdir(tmp_path)) == ["100%_002", "100%_004"]
    for name, wanted in ("100%_002", True), ("100%_003", False):
        run("DBExists", [], "exists", db_name=name, db_type=kind)
        assert workspace.FetchBlob("exists") == wanted
    open_reader(kind, tmp_path / "100%_002")
    run("Load", "reader", ["iter", "a"])
    assert workspace.FetchBlob("a").tolist() == [2] * 12
    with pytest.raises(RuntimeError, match="only one conversion"):
        run("Checkpoint", "iter", [], db="%s", db_type=kind)
    with pytest.raises(RuntimeError, match="written by Save"):
        write(kind, tmp_path / "100%_002", [b"more"], Mode.write)


@pytest.mark.parametrize("way", ["minidb", "lmdb", "bytes", "init net"])
def test_int8_tensors_and_counters_come_back(way, path):
    numbers = {"shape": [1, 2], "Y_scale": 0.5, "Y_zero_point": 8}
    run("Int8GivenTensorFill", [], "w", values=b"\x0a\xff", **numbers)
    run("Int8GivenIntTensorFill", [], "b", values=[10, -300], **numbers)
    run("CreateCounter", [], "k", init_count=3)
    run("CreateMutex", [], "m")
    serialized = {name: workspace.SerializeBlob(name) for name in "wbkm"}
    init, _ = mobile_exporter.Export(workspace, caffe2_pb2.NetDef(), "wb")
    place = {"db": str(path), "db_type": way, "absolute_path": 1}
    if is_file := way.endswith("db"):
        run("Save", [*serialized], [], **place)
    workspace.ResetWorkspace()
    for name in () if is_file else serialized if way == "bytes" else "k":
        workspace.DeserializeBlob(name, serialized[name])
    if is_file:
        run("Load", [], [*serialized], **place)
    elif way == "init net":
        workspace.RunNetOnce(init)
    run("RetrieveCount", "k", "count")
    assert workspace.FetchBlob("count") == 3
    assert [workspace.FetchInt8BlobRealVal(x).tolist() for x in "wb"] == [[[1, 123.5]], [[1, -154]]]


def test_a_changed_value_in_an_lmdb_checkpoint_is_noticed(path):
    place = {"db": str(path), "db_type": "lmdb", "absolute_path": 1}
    workspace.FeedBlob("text", b"precious")
    run("Save", "text", [], **place)
    data = path / "data.mdb"
    data.write_bytes(data.read_bytes().replace(b"precious", b"precocio"))
    with pytest.raises(RuntimeError, match=r"samples.*record 0 \(b'text'\) fails its checksum"):
        run("Load", [], "text", **place)


SAVER = """
import os, signal, sys, numpy as np
from demitasse.caffe2.python import core, workspace
workspace.blobs.update({"iter": np.int64([2]), "w": np.ones(10**5, np.float32)})
place = {"db": sys.argv[1], "db_type": "lmdb", "absolute_path": 1}
save = core.CreateOperator("Checkpoint", ["iter", "w"], [], **place)
os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)
workspace.RunOperatorOnce(save)
"""


@posix
@pytest.mark.parametrize("name", ["step1", "step%d"])
def test_a_killed_checkpoint_leaves_the_last_one_and_no_half(tmp_path, name):
    workspace.ResetWorkspace(str(tmp_path))
    workspace.blobs.update({"iter": np.int64([1]), "w": np.float32([7])})
    run("Checkpoint", ["iter", "w"], [], db=name, db_type="lmdb")
    ended = subprocess.run([sys.executable, "-B", "-c", SAVER, tmp_path / name])
    assert ended.returncode == -signal.SIGKILL
    assert [each for each in os.listdir(tmp_path) if each[0] != "."] == ["step1"]
    workspace.ResetWorkspace()
    run("Load", [], "w", db="step1", db_type="lmdb")
    assert workspace.FetchBlob("w").tolist() == [7]


def test_summaries_go_to_a_file(tmp_path):
    workspace.ResetWorkspace(str(tmp_path))
    (net := core.Net("summaries")).Summarize("a/w", [], to_file=1)
    net.AddGradientOperators([net.SumElements("a/w", "loss")])
    workspace.CreateNet(net, input_blobs=["a/w"])
    for values in [1, 2, 4.5], [3]:
        workspace.FeedBlob("a/w", np.float32(values))
        workspace.RunNet(net)
    assert (tmp_path / "a%2Fw.summary").read_text(
        encoding="utf-8"
    ) == "1 4.5 2.5 1.80278\n3 3 3 0\n"


def test_a_summary_is_accurate_far_from_zero():
    workspace.FeedBlob("x", x := np.float32(1000 + np.cos(np.arange(6000))).reshape(2, -1))
    run("Summarize", "x", "y")
    wanted = [x.min(), x.max(), x.mean(dtype=float), x.std(dtype=float, ddof=1)]
    np.testing.assert_allclose(workspace.FetchBlob("y"), wanted, rtol=1e-5)
    workspace.FeedBlob("x", np.float32([]))
    with pytest.raises(RuntimeError, match=r"^Summarize: x is empty"):
        run("Summarize", "x", "y")


@pytest.mark.parametrize("kind", ["Checkpoint", "CreateDB", "DBExists", "Summarize"])
def test_a_loaded_net_may_not_touch_files(tmp_path, kind):
    arg = [utils.MakeArgument("to_file", 1)]
    net = caffe2_pb2.NetDef(op=[core.CreateOperator(kind, "x", "y", arg=arg)])
    (tmp_path / "net.pb").write_bytes(net.SerializeToString())
    with pytest.raises(dm.Error, match="may not read or write files"):
        dm.load(tmp_path / "net.pb")
