"""Rewrites a graph in place, so that it gives the same results in less time or memory.

For example, `fuse_activations` removes a feature map that only a ReLU reads:

    %5 = bn_normalise(%1, ...)    becomes    %6 = bn_normalise(%1, ..., rectify=True)
    %6 = relu(%5)
"""
