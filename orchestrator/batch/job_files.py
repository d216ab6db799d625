"""In a Ray job, a relative path is not where the user stands: it is in a copy on some node, which Ray deletes."""

import logging
import os
import socket
from pathlib import Path

from baton.errors import ConfigError
from orchestrator.batch.storage import Location

log = logging.getLogger("baton")


def check_job_files(source: Location, target: Location) -> None:
    if _is_in_upload(target):
        raise ConfigError(
            f"{target.name} is in Ray's copy of the working directory, which is not sent back and which Ray deletes; "
            "give -o an absolute path on a shared disk, or a URL such as s3://bucket/out.jsonl"
        )
    if _is_in_upload(source) and not Path(source.path).exists():
        raise ConfigError(
            f"cannot read {source.name}: it is not in the uploaded working directory, "
            "which leaves out what .gitignore, .rayignore and `excludes` name"
        )
    if target.is_local:
        log.info("The output is %s on the node %s", target.path, socket.gethostname())


def _is_in_upload(file: Location) -> bool:
    # Not the current folder: a job without an upload, or with a working directory used in place, keeps its files.
    return file.is_local and "/runtime_resources/working_dir_files/" in os.path.realpath(file.path)
