"""Run the frameworks' profilers, from inside the program or from outside it.

A *session* (`session`) starts the profiler of each chosen framework, and merges their traces into
one XSpace when it stops. One runs at a time. A *recording* (`record`) is a session around a `with`
block. A *capture* is a session that another process asks for: `server` answers XLA's
ProfilerService over gRPC, and `client` is the other end, for `capture`.

torch's profiler is safe only on the thread that it records. So in a capture, `handover` has the
training thread start and stop it, and `thread_exit` stops it if that thread ends first. A trace
also says what it lacks (`unseen`), and on what machine it ran (`machine`).
"""
