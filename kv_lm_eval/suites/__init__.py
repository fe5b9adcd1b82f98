"""What benchmark commands are built from: the shared options, and a session that runs and reports."""
