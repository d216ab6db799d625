"""What the workers have said of a request, and the results that are cut from it."""
