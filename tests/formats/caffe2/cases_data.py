"""The operators for databases and summaries work on files, so they have tests of their own."""

from tests.formats.caffe2.caffe2_cases import UNRECORDED

# test_caffe2_databases.py and test_caffe2_image_input.py run these.
UNRECORDED |= {
    "CreateDB",
    "DBExists",
    "TensorProtosDBInput",
    "ImageInput",
    "Checkpoint",
    "Summarize",
}
