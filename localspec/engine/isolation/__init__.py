"""What keeps a native fault from the host: one thread, a child process, trials, self-tests, watched files."""
