"""The `milepost` command. Each command imports what it needs when it runs, so that `status` never waits for torch."""
