"""Drives a scheduler and a runner with as many steps in flight as the runner takes."""

from baton.messages import RequestKey
from model_engine.request import EngineRequest


def generate(engine, tasks, overlaps=True):
    scheduler, runner = engine
    outputs, in_flight = [[] for _ in tasks], 0
    for index, task in enumerate(tasks):
        scheduler.add(EngineRequest(RequestKey(index, 0), task, [[]]))
    while (plan := scheduler.schedule()) or in_flight:
        if plan:
            runner.launch(plan)
            in_flight += 1
        if not plan or in_flight > (runner.steps_ahead if overlaps else 0):
            in_flight -= 1
            for token in scheduler.apply(runner.collect()):
                outputs[token.key.global_id].append(token.token_id)
    assert scheduler.cache.counts().in_use == 0
    return outputs
