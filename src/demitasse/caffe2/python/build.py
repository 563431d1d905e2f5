"""`caffe2.python.build`: every operator has a schema, and nothing was built with options."""

CAFFE2_NO_OPERATOR_SCHEMA = False
build_options: dict[str, str] = {}
