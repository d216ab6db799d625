"""Finds and downloads the files of models and adapters, on disk or on the Hugging Face Hub."""
