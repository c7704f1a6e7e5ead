"""The figures, one in each file. They take a suite's rows, as its CSV holds them."""
