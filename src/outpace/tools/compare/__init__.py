"""`outpace compare`: the returns of runs and of groups of seeds, as a table and a plot."""
