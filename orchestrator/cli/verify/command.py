"""`baton verify`: starts a cluster's workers with no service or front end before them, checks them, and reports."""

from contextlib import ExitStack

from baton.config import ClusterConfig
from baton.errors import ConfigError
from orchestrator.launch import LoopThread, prepare, read_model
from orchestrator.utils.open_files import raise_open_file_limit


def run(config: ClusterConfig, ray_address: str | None) -> None:
    raise_open_file_limit()
    with ExitStack() as cleanup:
        model = read_model(config, cleanup)
        if model.spec.kind == "encoder":
            raise ConfigError(
                "an encoder-only model moves no KV and draws no tokens: verify with a language model"
            )
        settings_builder, settings = prepare(model, ray_address, cleanup)

        # Only now, because Ray reads its environment as it is imported.
        from orchestrator.cli.verify.checks import verify
        from orchestrator.cli.verify.report import report, require_passed
        from orchestrator.cli.verify.workers import WorkerUnderTest
        from orchestrator.supervision.supervisor import Supervisor

        workers = {each.name: settings_builder.new_worker(each) for each in settings}
        loop = LoopThread()
        supervisor = Supervisor(lambda each: workers[each.name])
        cleanup.enter_context(loop.running())
        cleanup.callback(lambda: loop.run(supervisor.stop()))
        started = loop.run(supervisor.start(settings))
        subjects = [
            WorkerUnderTest(each, info, workers[each.name])
            for each, info in zip(settings, started, strict=True)
        ]
        verdict = loop.run(verify(subjects, config.max_links))
        print(report(verdict), flush=True)
    require_passed(verdict)
