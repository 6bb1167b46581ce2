"""R-style formulas. These modules import formulaic and pandas, which are optional."""
