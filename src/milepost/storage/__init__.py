"""Bytes on a local disk or any other store."""
