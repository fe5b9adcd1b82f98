"""The shared options and session that benchmark commands are built from, and the suites of the core."""
