"""Products whose formula reduces. The product itself is never stored, in forward or in backward.

Every output of such a formula is whole, or is one reduction over the rows or the columns that keeps
its dimension. `formulas/reductions.py` splits any other formula into one of these and a rest.
"""
