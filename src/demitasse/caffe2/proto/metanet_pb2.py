"""The messages that describe an exported predictor: its nets and blobs, each under a key."""

from demitasse.caffe2.proto._schema import message_class, more_messages

DESCRIPTOR = more_messages(
    "metanet",
    {
        "ModelInfo": """
            1 string project; 2 string modelClass; 3 string version;
            4 string predictorType=SINGLE_PREDICTOR; 5 string modelId""",
        "BlobsMap": "1 string! key; 2 string[] value",
        "NetsMap": "1 string! key; 2 NetDef! value",
        "PlansMap": "1 string! key; 2 PlanDef! value",
        "StringMap": "1 string! key; 2 string! value",
        "MetaNetDef": """
            1 BlobsMap[] blobs; 2 NetsMap[] nets; 3 ModelInfo modelInfo; 4 PlansMap[] plans;
            5 StringMap[] applicationSpecificInfo; 6 string[] blobsOrder; 7 string[] preLoadBlobs;
            9 string[] requestOnlyEmbeddings""",
    },
)
BlobsMap = message_class("BlobsMap", __name__)
MetaNetDef = message_class("MetaNetDef", __name__)
ModelInfo = message_class("ModelInfo", __name__)
NetsMap = message_class("NetsMap", __name__)
PlansMap = message_class("PlansMap", __name__)
StringMap = message_class("StringMap", __name__)
