"""The dashboard at `/`, and the data that it shows. Read `snapshot.py` first."""
