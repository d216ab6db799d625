"""`baton verify`: tests a cluster's versions, its KV links, and that split outputs equal unsplit.

command.py is the way in, and checks.py runs the checks in order. They drive the workers directly,
because the dispatcher would hide a faulty link by computing the KV again.
"""
