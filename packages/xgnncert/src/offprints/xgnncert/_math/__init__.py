"""The hash partition, the votes and the certified radii, as pure functions of arrays."""
