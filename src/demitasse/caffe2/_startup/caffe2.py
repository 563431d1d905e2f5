"""What `import caffe2` finds in a worker. It installs the importer, and gives way to its module."""

import importlib
import sys

from demitasse.caffe2 import install

if __name__ == "caffe2":
    del sys.modules[__name__]
    install()
    importlib.import_module(__name__)
