"""`FlightRecorder`: catch a bad step of an unattended run, explain it, and store it.

`recorder` is the public class. Its `monitor` sees each step: it keeps what the step starts from
(`replay`), and afterwards reads the loss and the gradient norm (`signals`). A healthy step ends
there. A bad one (`faults`, `growth_monitor`) is run again to find its cause (`diagnosis`), and goes
to the `reporter`, which logs and stores it (`incidents`). `updates` does the same for the
optimizer's step, and keeps the snapshots. `trainers` connects the monitor to loops that the user
does not write.

Terms:

- A *step* is one forward and backward pass. An *update* is one `optimizer.step()`.
- A *window* is the steps whose gradients accumulate for one update.
- A *sample* is a step in which the largest magnitude of every output, gradient and weight is read.

In a distributed run, every decision is made from numbers that all ranks have, so that all make the
same collective calls.
"""
