"""The one model of a trace, whichever format it came from.

A reader hands over `columns.Columns`: one array for each field, in the file's order.
`table.EventTable` sorts them and nests them, and `classify.interpret` says what each event is, by
Kineto's `categories` and the patterns in `event_names`. `coverage` then notes what the trace lacks
or what was not understood. Every analysis reads only the table.

- A *row* is an event's index in the table. A *mask* has one bool for each row.
- A *code* is an index into a list of distinct values, such as names. -1 stands for none.
- A *track* is a thread, a GPU stream, or a line that the profiler derived from others.
- An *op* is a device's work. With no accelerator in the trace, the host's CPU is the device.
- A *launch* is the host's call that queued an accelerator's op. The two share a correlation id.
- Times are in microseconds from the trace's origin.

`intervals` and `nesting` are the vectorised algorithms underneath. `split_events` gives their true
length to events that XLA records in two halves.
"""
