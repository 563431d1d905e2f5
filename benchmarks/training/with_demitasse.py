import importlib

import demitasse.caffe2

demitasse.caffe2.install()
ways = importlib.import_module("benchmarks.training.models").ways
