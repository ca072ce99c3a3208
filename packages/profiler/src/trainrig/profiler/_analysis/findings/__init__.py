"""The reasons that a summary can give for a slow run, each a `finding.Finding`.

- `truncation`: `truncated_trace`.
- `recompiles`: `recompile`. `renamed_events` warns when it may have missed some.
- `communication`: `exposed_communication` and `straggler`.
- `idle_device` looks for the three reasons why a device waits for the host, and keeps them from
  claiming the same time: `stalls` (`input_stall`), `syncs` (`host_sync`) and `launches`
  (`launch_bound`).
- `memory`: `memory_growth` and `out_of_memory`.

`intermittent` is the common test for a cause that comes only in some steps. Each module names its
thresholds at the top. docs/reference/profiler-summary.md states them for users.
"""
