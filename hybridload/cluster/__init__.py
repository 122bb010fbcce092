"""Several machines: the calls to them through Ray, their stages, and the overlap of passes among them."""
