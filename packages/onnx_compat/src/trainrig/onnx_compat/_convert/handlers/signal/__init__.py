"""Complex numbers and Fourier transforms, for a runtime that has no complex dtype.

splitting        replaces each complex tensor of a graph by a `Complex`
elementwise      the rule for each op that works on one complex number at a time
fourier          the transforms
complex_numbers  `Complex`, a pair of real tensors, and its arithmetic

Nothing here is in `registry`, since a handler replaces each output by one tensor and a complex
output needs two. Instead, `splitting.split_complex` is a pass of its own that runs before the
handlers. It goes from the inputs forward, so that each op finds its operands already split, and the
graph that it leaves is all real.

To support another complex op, add its type to `_LINEAR` in `splitting` if it treats both parts
alike, and otherwise give it a rule in `elementwise`.
"""
