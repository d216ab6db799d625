"""The processes of one worker. The leader has the scheduler, and every rank computes and moves its own shard."""
