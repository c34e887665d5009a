"""Other tools' configs, turned into the YAML that a user would write. Converting needs neither torch nor the data."""
