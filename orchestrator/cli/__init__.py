"""The `baton` command line: a module for each command, and a package for each large one."""
