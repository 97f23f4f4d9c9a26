"""Represents a step as a graph of values and of nodes without side effects.

A `Value` is a whole-batch tensor's shape, dtype and layout, and a `Node` is one call. The graph of
`x.exp().sum(0)` for eight samples prints as:

    input %0: float32[8, 100]
    %1: float32[8, 100] = exp(self=%0)
    %2: float32[100] = sum(self=%1, dim=[0], keepdim=False)
    return [%2]
"""
