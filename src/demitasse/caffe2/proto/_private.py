"""Messages that the runtime reads, but `caffe2.proto` does not offer."""

from demitasse.caffe2.proto._schema import message_class, more_messages

more_messages(
    "private",
    {
        # Caffe's record of an image.
        "Datum": """
            1 int32 channels; 2 int32 height; 3 int32 width; 4 bytes data; 5 int32 label;
            7 bool encoded""",
        # It follows a `DBReaderProto`, to which these fields are unknown.
        "ReaderState": """
            2040 uint64 number; 2041 uint64 turn; 2042 uint64 shards=1; 2043 uint64 shard""",
    },
)
Datum = message_class("Datum", __name__)
ReaderState = message_class("ReaderState", __name__)
