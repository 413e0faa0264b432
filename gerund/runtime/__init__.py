"""A loaded model: plan cache, execution, control flow, variables and taps."""
