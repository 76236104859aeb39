"""The experiments of the paper: what the notebooks in nbs/experiments call."""
