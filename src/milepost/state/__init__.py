"""A model's state: saving it, loading it, and proving that what was loaded is what was saved."""
