"""From a float32 file to one in float16, int8 or int4.

quantizer  finds the layers that can be reduced, and has `worker` write a file for some of them
worker     the child process, which calls onnxruntime's quantizers or `half`
half       converts to float16
rows       gives each row of an 8-bit layer's input a scale of its own
stored     keeps weights in 8 bits for ops that compute in float
search     finds the layers that have to stay in float

To **reduce** a layer is to give it the lower precision. Nothing here judges a file: the caller
passes in a function that does.
"""
