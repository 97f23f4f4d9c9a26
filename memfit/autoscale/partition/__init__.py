"""Decides which values are cut into pieces, and where stages end.

In `y = x.exp(); z = y - y.sum(0)`, the starred values are cut by samples. The sum is a reduction
over the batch, so the first stage must run for every micro-batch before the second can begin:

    stage 0:  y[8*, 100] = exp(x)    total[100] = sum(y)
    stage 1:  z[8*, 100] = sub(y, total)
"""
