"""From whatever the user passed to a traced TensorFlow function.

1. `source.resolve` brings a model of any kind into one form, a **source**: named flat inputs, and
   a function of them. `loading` reads it from a file if need be, and `signature` settles the
   names, shapes and dtypes of the inputs. `saved_config` explains a file that does not load.
   A `request` holds the user's options, by which `serving` changes the inputs and outputs. `twin`
   moves the work to a child process if Keras has another back end than TensorFlow.
2. `tracing.trace` makes a **trace** of it: a TensorFlow graph of the inference pass, with the
   layer behind each name scope. Meanwhile `layer_overrides` keeps layers from acting otherwise
   than in a direct call, and `recurrent` marks the loops that ONNX has one node for.

The source is the reference that a file is checked against, and the trace is what gets converted.
`structures` handles nested inputs and outputs, and `graph_queries` and `dataflow` answer questions
about a trace.

A **spec** is a tf.TensorSpec. A **sample** is a value that the user gave for one input.
"""
