"""`baton batch`: offline inference on an OpenAI batch file. Read command.py, then job.py.

The output has one row for each input line, in the input's order. So the rows are their own record
of progress, and a rerun resumes after the last one.
"""
