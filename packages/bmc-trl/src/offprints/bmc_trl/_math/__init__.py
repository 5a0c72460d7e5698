"""BMC's formulas, as pure functions of arrays."""
