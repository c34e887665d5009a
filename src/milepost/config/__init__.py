"""Configs: YAML and Python files, turned into the same objects that a user would build."""
