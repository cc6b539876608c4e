"""`bnb-core tune`: measures the ways to run each 4-bit product on this GPU, and stores the fastest."""
