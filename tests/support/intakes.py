"""The real intake of a model, with no workers behind it."""

from baton import load_config
from baton.messages import KvFormat, WorkerInfo
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import ModelFiles
from orchestrator.service.builder import build_input_processor


def input_processor_of(folder, settings=None, **process):
    """`process` has the fields of each worker's `WorkerInfo`."""
    config = load_config({"model": str(folder), **(settings or {})})
    started = WorkerInfo(kv_format=KvFormat(16), **process)
    records = [WorkerRecord(name, role, started) for name, role, _ in config.workers()]
    return build_input_processor(config, ModelFiles(ModelSource(config)), records)
