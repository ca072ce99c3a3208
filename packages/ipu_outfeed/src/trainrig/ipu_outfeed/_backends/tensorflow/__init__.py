"""Enqueuing in TensorFlow.

`enqueue` picks the first way out of the graph that is open:

1. A captured Keras step returns the entry among its results.
2. An ordinary graph calls the host, through `tf.numpy_function`.
3. XLA cannot call the host, so it writes to a `ring` buffer in a variable, which the host reads.

For the first and the last, `packing` turns entries into a *record*: one vector of 32-bit *words*
that also says the shapes of its tensors.
"""
