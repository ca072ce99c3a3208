"""The ops of `tf.image`, on tensors of shape (batch, height, width, channels).

resize      every method of `tf.image.resize`
filters     the functions that weight the source pixels in a resize
projective  rotations, zooms and other projective transforms
boxes       `crop_and_resize`, and soft suppression of overlapping boxes
colour      conversions to and from HSV, and adjustments of hue and saturation

Resizing and transforming both work backward: for each output pixel they compute a *source*
position in the input, and blend the pixels around it. Those pixels are its *taps*. The positions
are computed in float32 and in TensorFlow's order of operations, since a position that lies on the
border between two pixels has to fall on the same side as it does there.
"""

from . import boxes, colour, projective, resize

__all__ = ["boxes", "colour", "projective", "resize"]
