"""The batch autoscaler. It depends on torch, and on no other part of memfit."""
