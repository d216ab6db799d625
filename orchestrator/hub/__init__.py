"""Finds and downloads the files of models and adapters, on disk or on the Hugging Face Hub.

Start at model_source.py, which the orchestrator uses. Each rank uses weight_files.py on its node.
"""
