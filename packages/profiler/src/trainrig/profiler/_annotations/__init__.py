"""What a program writes into its own code: `TraceContext`, `trace_function` and `wait`.

An *annotation* is a named stretch of the program. While a profiler records, entering one opens a
*span* in that framework's own trace. While none does, the annotation is *idle*, and must cost next
to nothing, so that it can stay in the code for good.

`span` holds the two context managers and the idle check. `api` builds the decorator and `wait` on
them. Neither imports a framework, NumPy or protobuf: they use what the program has imported.
"""
