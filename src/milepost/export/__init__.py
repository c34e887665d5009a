"""Exporting: publishing a checkpoint's model apart from its run."""
