"""From a data set to a result: summaries, estimates, their uncertainty, and printing."""
