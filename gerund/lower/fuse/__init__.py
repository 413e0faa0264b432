"""The patterns that fusion looks for, a file for each kind of fused node."""
