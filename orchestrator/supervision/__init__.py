"""Getting workers running, on Ray, and talking to them."""
