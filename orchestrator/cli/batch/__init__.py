"""`baton batch`: one output row for each input line, in order, so the rows are their own record of progress."""
