"""The ledger of a long run, kept in memory. Only `Run` uses it."""
