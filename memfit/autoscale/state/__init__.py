"""What a step reads and changes: batches, generators, gradients and buffers."""
