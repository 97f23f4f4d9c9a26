"""The hardware: how much memory it has, how fast it is, and how to copy to it.

`Budget.parse("80%")` becomes bytes through the device's `Accelerator`, which also measures its
`Hardware` rates for the planner, and caps its allocator while a step runs.
"""
