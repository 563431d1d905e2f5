"""`caffe2.python.gru_cell`: gated recurrent units."""

from functools import partial

from demitasse.caffe2.python._cells import GRUCell
from demitasse.caffe2.python.rnn_cell import _LSTM

__all__ = ["GRU", "GRUCell"]

GRU = partial(_LSTM, GRUCell)
