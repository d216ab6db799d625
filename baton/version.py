"""Baton's version, which both baton-serve and baton-client are built with.

It is kept in code because a checkout that a Ray job uploads has no package metadata.
"""

VERSION = "0.1.0"
