"""The process that the work runs in: its device, threads, memory, random generators and signals."""
