"""`Estimator`, and the functions that work on a whole run."""
