"""The reasons that a summary can give for a slow run, each a `finding.Finding`.

- `truncation`: `truncated_trace`.
- `recompiles`: `recompile`. `renamed_events` warns when it may have missed some.
- `communication`: `exposed_communication` and `straggler`.
- `idle_device` looks for the three reasons why a device waits for the host, and keeps them from
  claiming the same time: `stalls` (`input_stall`), `syncs` (`host_sync`) and `launches`
  (`launch_bound`). There, `loop` is a mask of the events on the threads that drive the device.

Each module names its thresholds at the top. docs/profiler-command.md states them for users.
"""
