"""Tables: feature columns, the networks over them, and the estimators that people know from TensorFlow."""
