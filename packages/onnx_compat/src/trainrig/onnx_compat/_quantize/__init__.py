"""From a float32 file to one in float16, int8 or int4.

quantizer  finds the layers that can be reduced, and has `worker` write a file for some of them
worker     the child process, which calls onnxruntime's quantizers or `half`
half       converts to float16
search     finds the layers that have to stay in float

To **reduce** a layer is to give it the lower precision. Nothing here judges a file: the caller
passes in a function that does.
"""
