"""The formulas, as pure functions of arrays. The paper's are in `gradient` and `semicircle`."""
