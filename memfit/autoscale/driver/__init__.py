"""Takes a step: it records, compiles and runs it, and retries if memory runs out.

For `auto.backward(x, y)`, the `Runner` opens a `Recording` and runs the user's code in it. The
`PlanCache` finds that the tape is new, and `pipeline.choose` plans it. The next batch makes the
same tape, and gets the same program. If the plain step fits, later ones are only watched.

A wrapped model's step spans several calls of the user's, and an `OpenStep` carries it between them.
"""
