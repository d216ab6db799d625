"""A worker process: one engine, the roles that it holds, and its links. It knows nothing of Ray."""
