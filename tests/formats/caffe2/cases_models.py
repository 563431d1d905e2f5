"""The operators that keep replicas alike."""

from tests.formats.caffe2.caffe2_cases import UNRECORDED, f, flat, positive

flat("ChannelStats", f(2, 3, 4, 2), outputs=2)
flat("ChannelStats", f(2, 4, 2, 3), outputs=2, order="NHWC")
flat("ChannelBackpropStats", f(2, 3, 4, 2), f(3), positive(3), f(2, 3, 4, 2), outputs=2)

# test_caffe2_replicas.py and test_caffe2_models.py run these.
UNRECORDED |= {"NCCLAllreduce", "Free", "FileStoreHandlerCreate", "RedisStoreHandlerCreate"}
