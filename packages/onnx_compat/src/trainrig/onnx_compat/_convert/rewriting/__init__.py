"""Our own pass over the finished ONNX graph, which knows how dynamic sizes relate to each other.

sizes      a dynamic size as a formula, such as 4 * batch
inference  the shape of each tensor in such sizes, and the contents of the tensors that hold sizes
graph      a graph that is built anew, node by node, with both known at every step
layout     rules that drop or merge reshapes and transposes
attention  the rule that writes an Attention node
rewrite    runs the rules

A **rule** looks back from one node through its producers, and returns a tensor with the same
values, or None. The bodies of loops and branches are left as they are.
"""
