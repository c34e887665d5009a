"""Asynchronous training on parameter servers.

A trainer pulls the parameters, computes a gradient and leaves its parts with the servers. Only then does it ask the
chief to commit it. The chief gives each commit the next step and has every server apply it, so an update is whole or
absent even if its worker dies, and between two commits all servers are at one step.
"""
