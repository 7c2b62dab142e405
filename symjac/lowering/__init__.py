"""Target-independent lowering: programs, contraction order and loop nests."""
