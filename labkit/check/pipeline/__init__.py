"""labkit.accelerate: a check for each stage of a pipeline that is worth one, and the swap."""
