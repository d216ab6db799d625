"""The `baton` command line. Read main.py first: it lists the commands.

Each command, or close family of commands, has a module with its flags and what it does. A large
one has a package, where command.py is the way in. flags.py, clusters.py and output_paths.py hold
what the commands share.
"""
