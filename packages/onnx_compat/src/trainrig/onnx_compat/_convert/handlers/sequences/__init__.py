"""Ops on sequences of steps.

recurrent     Keras's LSTM, GRU and SimpleRNN, as ONNX's native nodes
tensor_lists  TensorArrays, as dense tensors
ctc           greedy CTC decoding

A tensor is *time-major* if its shape is (time, batch, ...), and *batch-major* if it is (batch,
time, ...). The op types that the first two modules handle are not TensorFlow's: freezing writes
them into the graph, where it finds a recurrent layer or a TensorArray that needs them.
"""

from . import ctc, recurrent, tensor_lists

__all__ = ["ctc", "recurrent", "tensor_lists"]
