"""The processes (ranks) of one worker, which has several under tensor or pipeline parallelism.

The leader (rank 0) has the scheduler. Every rank computes its own shard of each step, and moves its
own part of the KV. Read rank.py first, for what a rank can do, and then rank_group.py, for how the
leader calls them all. follower.py is the other end of those calls.
"""
