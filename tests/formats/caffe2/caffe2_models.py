"""Models whose parameters must have the names and the shapes of the real Caffe2's.

Run by the real one's Python, this prints the table of `test_caffe2_models.py`.
"""

import zlib

from caffe2.python import model_helper
from caffe2.python.models import resnet, shufflenet
from caffe2.python.models.seq2seq import seq2seq_util


def translator(model, attention="regular", encoder=(2, 3), decoder=(3, 3, 2), words=6):
    """Gives the scores of the words."""
    source, lengths, target, steps = model.net.AddExternalInputs("source", "n", "target", "m")
    table = seq2seq_util.build_embeddings(model, words, 2, "table", False)
    layers, above = ([{"num_units": n} for n in each] for each in (encoder, decoder))
    settings = {"encoder_layer_configs": layers, "use_bidirectional_encoder": True}
    encoded = seq2seq_util.build_embedding_encoder(
        model, settings, len(above), source, lengths, words, table, 2, attention != "none"
    )
    decoded = seq2seq_util.build_embedding_decoder(
        model, above, target, steps, lengths, *encoded, words, table, 2, attention, False
    )
    return seq2seq_util.output_projection(model, *decoded, words, 4)


MODELS = {
    "resnet50": lambda model: resnet.create_resnet50(model, "x", 3, 10, "label"),
    "resnext18": lambda model: resnet.create_resnext(model, "x", 1, 2, 18, 4, 2, is_test=True),
    "resnet_32x32": lambda model: resnet.create_resnet_32x32(model, "x", 3, 1, 10),
    "shufflenet": lambda model: shufflenet.create_shufflenet(model, "x", 3, 10, "label"),
    "detector": lambda model: shufflenet.ShuffleNetV2Builder(
        model, "x", 3, 10, 4, "0.5x", detection=True
    ).create(),
    "translator": translator,
    "plain translator": lambda model: translator(model, "none", (2, 3, 4), (3,)),
}


def summary(name):
    """The number of parameters, and a checksum of them and of the operators that use them."""
    MODELS[name](model := model_helper.ModelHelper())
    facts = [list(map(str, model.GetAllParams()))]
    sizes = "shape", "kernel", "stride", "pad", "group", "epsilon", "momentum", "axis"
    for op in [*model.param_init_net.Proto().op, *model.net.Proto().op]:
        numbers = sorted((x.name, x.i, x.f, *x.ints) for x in op.arg if x.name in sizes)
        blobs = sorted(op.input) if op.type == "RecurrentNetwork" else list(op.input)
        facts.append([op.type, blobs, op.output[0], numbers])
    return len(facts[0]), zlib.crc32(repr(facts).encode())


if __name__ == "__main__":
    print({name: summary(name) for name in MODELS})
