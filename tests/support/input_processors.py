"""Builds a model's real InputProcessor, with no workers behind it."""

from baton import load_config
from baton.messages import KvFormat, WorkerInfo
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import ModelFiles
from orchestrator.service.builder import build_input_processor


def make_input_processor(folder, settings=None, **worker_fields):
    """Returns the input processor for workers whose `WorkerInfo` has `worker_fields`."""
    config = load_config({"model": str(folder), **(settings or {})})
    worker_info = WorkerInfo(kv_format=KvFormat(16), **worker_fields)
    records = [WorkerRecord(name, role, worker_info) for name, role, _ in config.workers()]
    return build_input_processor(config, ModelFiles(ModelSource(config)), records)
