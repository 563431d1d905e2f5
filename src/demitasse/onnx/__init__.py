"""ONNX models. `demitasse.load` reads them, and `backend` has the interface of `onnx.backend`."""
