"""Where a run's results go: tables, plots and the index."""
