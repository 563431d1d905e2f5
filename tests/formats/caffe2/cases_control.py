"""Calls of the operators of control flow that work on tensors alone."""

import numpy as np

from tests.formats.caffe2.caffe2_cases import UNRECORDED, f, flat, ints

MASK = np.array([True, False, True])
flat("Conditional", MASK, f(3, 2, 5), f(3, 2, 5))
flat("Conditional", MASK, ints(3), ints(3))
flat("Conditional", MASK, ints(3, 2).astype(np.int64) + 2**60, ints(3, 2).astype(np.int64))

UNRECORDED |= {
    # test_caffe2_control.py runs these.
    *("If", "While", "Do", "CreateScope", "HasScope", "CreateTape", "AppendToTape", "TapeGradient"),
    # test_caffe2_functions.py runs these.
    *("Python", "PythonGradient"),
    # test_caffe2_queues.py runs these.
    *("CreateBlobsQueue", "EnqueueBlobs", "DequeueBlobs", "SafeEnqueueBlobs", "SafeDequeueBlobs"),
    *("WeightedSampleDequeueBlobs", "CloseBlobsQueue", "CreateCounter", "CountUp", "CountDown"),
    *("CheckCounterDone", "RetrieveCount", "ResetCounter"),
}
