"""`ImageInput`, against NumPy. The Caffe2 that the other operators are recorded from lacks it."""

import io

import numpy as np
import pytest
from caffe2.python import brew, model_helper, workspace
from PIL import Image

from tests.formats.caffe2.test_caffe2_databases import open_reader, record, run, write

RGB = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
BGR = RGB[..., ::-1]


def png(pixels=RGB):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return np.array([file.getvalue()], object)


@pytest.fixture
def read(tmp_path):
    def read(values, outputs=2, **arguments):
        write("minidb", tmp_path / "images", values)
        open_reader("minidb", tmp_path / "images")
        names = [f"out{n}" for n in range(outputs)]
        defaults = {"batch_size": len(values), "is_test": 1, "crop": 4, "minsize": 4}
        run("ImageInput", "reader", names, **defaults | arguments)
        return workspace.FetchBlobs(names)

    return read


def test_the_middle_is_cropped_and_normalized(read):
    colours = {"mean": 9.0, "mean_per_channel": [1.0, 2.0, 3.0], "std": 2.0}
    images, labels = read([record(png(), np.int32(5)), record(BGR, np.int32([6]))], **colours)
    wanted = np.float32((BGR[2:6, 4:8] - np.float32([1, 2, 3])) / 2)
    np.testing.assert_array_equal(images, np.stack([wanted] * 2), strict=True)
    np.testing.assert_array_equal(labels, np.int32([5, 6]), strict=True)


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ({"scale": 4, "minsize": None}, BGR.reshape(4, 2, 6, 2, 3).mean((1, 3))[:, 1:5]),
        ({"scale": 4, "minsize": None, "warp": 1}, BGR.reshape(4, 2, 4, 3, 3).mean((1, 3))),
        ({"random_scale": [4, 4]}, BGR.reshape(4, 2, 6, 2, 3).mean((1, 3))[:, 1:5]),
        ({"color": 0}, BGR[2:6, 4:8] @ [[0.114], [0.587], [0.299]]),
        ({"use_gpu_transform": 1, "output_type": "float16"}, BGR[2:6, 4:8].transpose(2, 0, 1)),
        (
            {"bounding_ymin": 1, "bounding_xmin": 0, "bounding_height": 4, "bounding_width": 6},
            BGR[1:5, 1:5],
        ),
    ],
)
def test_framing(read, arguments, wanted):
    images, _ = read([record(png(), np.int32(0))], **arguments)
    np.testing.assert_allclose(images[0], wanted, atol=1)
    assert images.dtype == arguments.get("output_type", "float32")


def test_a_small_image_grows_to_minsize(read):
    ramp = np.uint8([[0, 80], [0, 80]])
    images, _ = read([record(png(ramp), np.int32(0))], color=0)
    assert images[0, ..., 0].tolist() == [[0, 20, 60, 80]] * 4


def test_training_takes_every_crop_and_mirror_and_repeats_for_a_seed(read):
    values = [record(png(RGB[:5, :5]), np.int32(0))]
    options = {"is_test": 0, "mirror": 1, "batch_size": 80, "random_seed": 3}
    images, _ = read(values, **options)
    crops = [BGR[y : y + 4, x : x + 4][:, ::way] for y in (0, 1) for x in (0, 1) for way in (1, -1)]
    assert {x.tobytes() for x in images} == {np.float32(x).tobytes() for x in crops}
    np.testing.assert_array_equal(read(values, **options, decode_threads=1)[0], images)


@pytest.mark.parametrize("name", ["color_jitter", "color_lighting", "scale_jitter_type"])
def test_jitter_varies_about_the_image_and_only_in_training(read, name):
    values, options = [record(png(RGB[:4, :4]), np.int32(0))], {name: 1, "batch_size": 200}
    images, _ = read(values, **options, is_test=0, random_seed=1)
    assert images.std(0).min() > 1
    np.testing.assert_allclose(images.mean((0, 1, 2)), BGR[:4, :4].mean((0, 1)), rtol=0.2)
    assert (read(values, **options)[0] == BGR[:4, :4]).all()


@pytest.mark.parametrize(
    ("kind", "given", "wanted"),
    [
        (1, [np.int32([2, 0])], np.int32([1, 0, 1])),
        (2, [np.float32([4, 5, 6])], np.float32([4, 5, 6])),
        (3, [np.int32([1]), np.float32([0.5])], np.float32([0, 0.5, 0])),
    ],
)
def test_labels_further_outputs_and_a_box(read, kind, given, wanted):
    value = record(png(), *given, np.int64([7, 8]), np.int32([3, 2, 4, 4]))
    images, labels, more = read([value], 3, label_type=kind, num_labels=3, output_sizes=[2])
    np.testing.assert_array_equal(labels, wanted[None], strict=True)
    assert more.tolist() == [[7, 8]]
    assert (images == BGR[3:7, 2:6]).all()


def test_caffes_records_through_brew(tmp_path):
    def datum(head, data, tail):
        return head + b'"' + bytes([len(data) & 127 | 128, len(data) >> 7]) + data + tail

    planes = BGR.transpose(2, 0, 1)
    raw = datum(b"\x08\x03\x10\x08\x18\x0c", planes.tobytes(), b"\x28\x05")
    write("lmdb", tmp_path / "images", [raw, datum(b"", png()[0], b"\x28\x06\x38\x01")])
    model = model_helper.ModelHelper("images")
    reader = model.CreateDB("reader", db=tmp_path / "images", db_type="lmdb")
    options = {"batch_size": 2, "use_caffe_datum": True, "scale": 8, "crop": 8, "is_test": True}
    brew.image_input(model, reader, ["data", "label"], **options)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    assert (workspace.FetchBlob("data") == planes[..., 2:10]).all()
    assert workspace.FetchBlob("label").tolist() == [5, 6]


@pytest.mark.parametrize(
    ("value", "arguments", "message"),
    [
        (record(np.array([png()[0][:90]], object), np.int32(0)), {}, "record 0.*damaged"),
        (record(np.array([b"text"], object), np.int32(0)), {}, "record 0.*unknown format"),
        (record(png()), {}, "record 0.*1 tensors, but needs 2"),
        (record(png(), np.int32([3])), {"label_type": 1, "num_labels": 3}, "below num_labels"),
        (record(png(), np.int32(0)), {"use_caffe_datum": 1}, "record 0.*Datum"),
        (b"x", {"crop": 5}, "crop, 5"),
        (b"x", {"scale": 4}, "one of scale and minsize"),
        (b"x", {"std": 0.0}, "std must not be 0"),
        (b"x", {"mean_per_channel": [1.0, 2.0]}, "1 or 3"),
    ],
    ids=range(9),
)
def test_bad_input(read, value, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        read([value], **arguments)


def test_a_damaged_image_is_named_whatever_its_decoder_raises(read):
    Image.fromarray(RGB).save(file := io.BytesIO(), "TIFF")
    # The offsets of its strips are said to be floats.
    data = file.getvalue().replace(b"\x11\x01\x04\x00", b"\x11\x01\x0b\x00")
    with pytest.raises(RuntimeError, match=r"images.*record 0.*damaged"):
        read([record(np.array([data], object), np.int32(0))])
