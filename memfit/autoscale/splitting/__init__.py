"""Which operators can run one micro-batch at a time, and how their results are pooled."""
