"""Looking inside a loaded model, in the terms of the graph that was imported.

`scope` relates that graph to the one that runs, `matching` and `demand` decide what is needed,
`instrument` and `capture` get it from a run, `readout` makes records of it, with `native` for
the hidden values, and `diagnosis` finds the operator behind a NaN.
"""
