"""Read and write trace files.

There are two formats. An *XSpace* (`.xplane.pb`) is the protobuf of JAX and TensorFlow: a *plane*
for each device holds a *line* for each thread, whose events carry *stats*, their metadata. *Chrome
JSON* is what torch's profiler, Kineto, writes, and what Perfetto opens.

Reading: `load` takes paths, with `folders` for log folders, `jobs` to tell ranks from separate
runs, and `compression` for gzip. `parse` tells the format and calls `xplane` (over `xplane_events`)
or `chrome` (over `json_stream` and `chrome_tracks`). The result is a `trace.Trace`. `hlo` reads the
compiled programs that an XSpace holds.

Writing: a recording goes through `from_kineto` and `merge` to one XSpace, and `perfetto` exports.

`schema` declares the protobuf messages, and `planes` handles a plane's tables of names.
"""
