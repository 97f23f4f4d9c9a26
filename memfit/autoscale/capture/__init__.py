"""Runs the user's code on shadows, which are tensors without values, and records its calls.

In `loss = model(x).mean()`, the first convolution meets a weight, so it goes on the tape and
returns a shadow. Every call on that shadow goes on the tape too, and so do those of
`loss.backward()`. A `loss.item()` in between is a graph break: the driver computes the loss, and
the recording goes on. At the end, `trace` turns the tape into a graph without side effects.
"""
