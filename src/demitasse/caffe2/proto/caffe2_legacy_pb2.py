"""The values of the argument `legacy_pad`."""

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from demitasse.caffe2.proto._schema import DESCRIPTOR

LegacyPadding = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["LegacyPadding"])
NOTSET, VALID, SAME, CAFFE_LEGACY_POOLING = LegacyPadding.values()
