"""From a trace to an ONNX model. `driver.convert` runs these steps:

1. `freeze` walks the trace once. It inlines calls, computes all that does not depend on the
   inputs, and hands the remaining ops to a `graph_builder`. `tensor_lists` decides how
   TensorArrays are to be represented.
2. tf2onnx rewrites that graph, with our `folding`, and maps each TensorFlow op to ONNX nodes. Our
   `handlers` go first, for the ops that it lacks or gets wrong.
3. tf2onnx's optimizer **passes** run, some of them mended in `tf2onnx_private`.
4. `weights` puts the large weights back, and writes the file. In between, `rewriting` runs a
   pass of our own, which simplifies reshapes, writes Attention nodes and names the outputs' axes.

A **known** tensor is one whose value is fixed at export time. A **body** is the graph inside a loop
or a branch. A **held-out** weight is kept out of the graph until step 4, since tf2onnx copies
every constant several times in each pass.
"""
