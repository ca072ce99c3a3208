"""Ops that slide a window over an image or a volume. TensorFlow runs 1-D ones as 2-D.

layout      reads the attributes that they all share, and works out the padding
forward     convolution, and the bias of a 1-D one
transposed  transposed convolution
pooling     maximum and average pooling
patches     `tf.image.extract_patches`

The *spatial* axes are those other than batch and channels. TensorFlow usually has the channels
last, and ONNX always has them second. So a handler transposes its input, applies the ONNX operator
and transposes back; the optimizer later cancels the transposes between neighbouring layers.

Along each spatial axis, the *window* has some number of taps, which lie a *dilation* apart. Its
*span* is the length that they cover: 3 taps with a dilation of 2 span 5. It moves by a *stride*.
"SAME" padding is just enough for ceil(size / stride) outputs, with any odd pixel at the end.
"""

from . import forward, patches, pooling, transposed

__all__ = ["forward", "patches", "pooling", "transposed"]
