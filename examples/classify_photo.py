"""Say what a photo shows, with one of timm's pretrained ResNets. PyTorch is not needed.

    pip install '.[onnx,image]' huggingface_hub safetensors
    python examples/classify_photo.py cat.png

The weights come from Hugging Face, and are written out as an ONNX model on the way.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import demitasse as dm


def resnet(weights):
    """The layers follow from the names of the weights."""
    nodes, used = [], []

    def add(kind, *inputs, **attributes):
        used.extend(name for name in inputs if name in weights)
        nodes.append(helper.make_node(kind, inputs, [name := f"t{len(nodes)}"], **attributes))
        return name

    def unit(x, conv, norm, stride=1):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = "weight", "bias", "running_mean", "running_var"
        return add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", unit("image", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        depth = 3 if f"{block}.conv3.weight" in weights else 2
        stride, skip = 2 if block.endswith(".0") and block != "layer1.0" else 1, x
        for n in range(1, depth + 1):
            x = unit(x, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == depth - 1 else 1)
            x = add("Relu", x) if n < depth else x
        if f"{block}.downsample.0.weight" in weights:
            skip = unit(skip, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = add("Relu", add("Add", x, skip))
    add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    nodes[-1].output[0] = "logits"
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000])
    tensors = [numpy_helper.from_array(weights[name], name) for name in used]
    graph = helper.make_graph(nodes, "resnet", [image], [logits], tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def pixels(path):
    with Image.open(path) as photo:
        square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224))
    scaled = (np.asarray(square) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return scaled.transpose(2, 0, 1)[None].astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photo")
    parser.add_argument("--depth", choices=["18", "50"], default="18")
    parser.add_argument("--compare", action="store_true", help="also run ONNX Runtime")
    options = parser.parse_args()
    inputs = {"image": pixels(options.photo)}
    weights = load_file(hf_hub_download(f"timm/resnet{options.depth}.a1_in1k", "model.safetensors"))
    settings = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    labels = json.loads(settings.read_bytes())["id2label"]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(resnet(weights), path := os.path.join(folder, "resnet.onnx"))
        logits = dm.load(path).run(inputs)["logits"][0]
        odds = dm.softmax(logits)
        for best in dm.top_k(odds, 3)[1]:
            print(f"{odds[best]:6.1%}  {labels[str(best)]}")
        if options.compare:
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"
            import onnxruntime

            (theirs,) = onnxruntime.InferenceSession(path).run(None, inputs)[0]
            gap = np.abs(logits - theirs).max() / np.abs(theirs).max()
            print(f"The logits differ from ONNX Runtime's by {gap:.1e} of the largest.")


if __name__ == "__main__":
    main()
