"""The process that the work runs in: its device, threads, memory, generators and signals, and its place in a job."""
