"""The HTML report. Python gathers one JSON document, and the scripts in `assets` draw it."""
