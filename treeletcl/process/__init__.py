"""What the whole process shares: threads, the GIL, Ctrl-C and the heap."""
