"""What is kept for callers that fall behind or never come back."""

import asyncio
import gc
import threading
import weakref

import pytest

from baton import (
    FinishReason,
    Logits,
    LogProb,
    OverloadedError,
    Request,
    RequestType,
    Response,
    Result,
    ToolCall,
)
from orchestrator.dispatch.dispatcher import SubmittedRequest
from orchestrator.frontends.grpc import client_mailboxes as grpc_clients
from orchestrator.frontends.grpc.client_mailboxes import ClientMailboxes, require_mailbox_capacity
from orchestrator.service.input_runner import InputRunner
from orchestrator.service.mailbox import (
    MAX_MERGED_TOKENS,
    MERGE_ABOVE_BYTES,
    Mailbox,
    ResponseFilter,
)
from orchestrator.utils.thread_pools import run_in_pool
from tests.support.clusters import text_of, tokens_of


def start(
    mailbox, global_id=1, kind=RequestType.CONTEXT_AND_GENERATION, worker=0, repeats_tokens=False
):
    mailbox.running[global_id] = SubmittedRequest(global_id, kind, worker, repeats_tokens)
    return mailbox


def response(token_ids, global_id=1, is_final=False):
    text = "".join(f"{token_id} " for token_id in token_ids)
    reason = FinishReason.LENGTH if is_final else None
    result = Result(
        output_token_ids=[list(token_ids)], text=text, is_final=is_final, finish_reason=reason
    )
    return Response(global_id=global_id, result=result)


def take(mailbox, **wanted):
    return asyncio.run(mailbox.take(ResponseFilter(**wanted), timeout_s=0))


def take_global_ids(mailbox, **wanted):
    return [taken.global_id for taken in take(mailbox, **wanted)]


def test_a_slow_reader_gets_every_token_in_few_responses():
    mailbox = start(Mailbox())
    length = 20_000
    for token in range(length):
        mailbox.put(response([token], is_final=token == length - 1))
    assert mailbox.num_bytes < MERGE_ABOVE_BYTES + 50 * length
    taken = asyncio.run(mailbox.take_all())
    assert (tokens_of(taken), text_of(taken)) == (
        list(range(length)),
        response(range(length)).result.text,
    )
    assert [len(tokens_of([reply])) for reply in taken[:100]] == [1] * 100
    assert max(len(tokens_of([reply])) for reply in taken) == MAX_MERGED_TOKENS
    finish_reasons = [reply.result.finish_reason for reply in taken]
    assert finish_reasons == [None] * (len(taken) - 1) + [FinishReason.LENGTH]
    assert len(taken) < 150
    assert mailbox.num_bytes == 0


def test_responses_that_repeat_replace_each_other_and_an_error_replaces_nothing():
    mailbox = start(Mailbox(), repeats_tokens=True)
    for length in range(1, 1001):
        mailbox.put(response(range(length)))
    mailbox.put(Response(global_id=1, error="broken"))
    assert mailbox.num_bytes < 2 * MERGE_ABOVE_BYTES
    *results, error = take(mailbox)
    assert [tokens_of([reply]) for reply in results] == [
        list(range(n)) for n in (*range(1, len(results)), 1000)
    ]
    assert error.error == "broken"


def test_a_slow_reader_loses_nothing_of_several_sequences():
    def delta(index, position):
        is_first = index == position == 0
        logits = Logits(vocab_size=1, data=bytes(MERGE_ABOVE_BYTES)) if is_first else None
        return Result(
            output_token_ids=[[position]],
            text="t",
            reasoning="r",
            is_final=False,
            sequence_index=index,
            tool_calls=[ToolCall(index=0, id="" if position else f"call {index}", arguments="a")],
            log_probs=[[LogProb(token_id=position, log_prob=-index, rank=1, top={})]],
            context_logits=logits,
        )

    mailbox = start(Mailbox())
    for position in range(500):
        for index in range(3):
            mailbox.put(Response(global_id=1, result=delta(index, position)))
    first, *merged = [reply.result for reply in take(mailbox)]
    assert first == delta(0, 0)
    assert [result.sequence_index for result in merged] == [0, 1, 2]
    for index, result in enumerate(merged):
        positions = list(range(0 if index else 1, 500))
        assert (
            result.output_token_ids[0]
            == [log_prob.token_id for log_prob in result.log_probs[0]]
            == positions
        )
        assert (
            len(result.text)
            == len(result.reasoning)
            == len(result.tool_calls[0].arguments)
            == len(positions)
        )
    assert (merged[2].tool_calls[0].id, mailbox.num_bytes) == ("call 2", 0)


def test_filters_take_only_what_they_name():
    mailbox = Mailbox()
    for global_id, kind, worker in [
        (1, "context_only", 0),
        (2, "context_only", 1),
        (3, "generation_only", 1),
    ]:
        start(mailbox, global_id, RequestType(kind), worker).put(response([7], global_id))
    assert mailbox.count(ResponseFilter(worker=1)) == 2
    assert mailbox.count(ResponseFilter(frozenset({1, 8, 9, 10}))) == 1
    assert take_global_ids(mailbox, type=RequestType.CONTEXT_ONLY, worker=1) == [2]
    assert take_global_ids(mailbox, global_ids=frozenset({3})) == [3]
    assert take_global_ids(mailbox) == [1]
    assert (take(mailbox), mailbox.num_bytes) == ([], 0)


def test_a_large_backlog_is_taken_in_parts_and_in_order():
    mailbox = start(Mailbox())
    for first in range(0, 200_000, 2000):
        mailbox.put(response(range(first, first + 2000)))
    parts = list(iter(lambda: take(mailbox), []))
    assert len(parts) > 1
    assert [token for part in parts for token in tokens_of(part)] == list(range(200_000))


def leave_uncollected(clients, token, num_tokens):
    with clients.open_call(token) as mailbox:
        start(mailbox).put(response([1] * num_tokens, is_final=True))
    return mailbox


def test_a_client_that_does_not_collect_may_start_nothing_more(monkeypatch):
    monkeypatch.setattr(grpc_clients, "MAX_CLIENT_BYTES", 10_000)
    mailbox = leave_uncollected(ClientMailboxes(print), "lazy", 1000)
    with pytest.raises(OverloadedError, match="collect them"):
        require_mailbox_capacity(mailbox)
    assert take(mailbox)
    require_mailbox_capacity(mailbox)


def test_beyond_the_total_the_client_that_called_longest_ago_is_dropped_and_told(monkeypatch):
    monkeypatch.setattr(grpc_clients, "MAX_TOTAL_BYTES", 100_000)
    closed = []
    clients = ClientMailboxes(closed.append)
    with clients.open_call("owed nothing"):
        pass
    for token in ("back again", "gone", "new"):
        leave_uncollected(clients, token, 1000)
    with clients.open_call("back again"):
        pass
    clients.enforce_limits()
    assert closed == ["gone"]
    assert 0 < clients.uncollected_bytes <= 100_000
    with pytest.raises(OverloadedError, match="dropped"), clients.open_call("gone"):
        pass
    with clients.open_call("gone") as mailbox:
        assert mailbox.num_bytes == 0


def test_many_tokens_leave_few_entries_and_those_with_nothing_go_first(monkeypatch):
    monkeypatch.setattr(grpc_clients, "MAX_CLIENTS", 3)
    now = 0.0
    closed = []
    clients = ClientMailboxes(closed.append, lambda: now)
    for number in range(5):
        leave_uncollected(clients, f"owed {number}", 1)
    for number in range(100):
        with clients.open_call(f"passer-by {number}"):
            pass
    clients.enforce_limits()
    assert closed == ["owed 0", "owed 1"]
    now = grpc_clients.IDLE_LIMIT_S
    clients.close_idle()
    assert closed == [f"owed {number}" for number in range(5)]


@pytest.mark.timeout(30)
def test_small_prompts_do_not_wait_for_large_ones():
    may_finish = threading.Event()

    class SlowOnLarge:
        def process_request(self, request, shared, totals):
            assert request.prompt == "small" or may_finish.wait(20)
            return request

    async def run():
        input_runner = InputRunner(SlowOnLarge())
        text = "a" * 100_000
        large = [Request(prompt=text * 20), Request(input_token_ids=[1] * 100_000)]
        large += [
            Request(messages=[{"role": "user", "content": text}]),
            Request(chat_template_kwargs={"a": [text]}),
        ]
        waiting = [
            asyncio.ensure_future(input_runner.process_call([request])) for request in large * 40
        ]
        await asyncio.sleep(0)
        assert await input_runner.process_call([Request(prompt="small")]) == [
            Request(prompt="small")
        ]
        assert not any(task.done() for task in waiting)
        may_finish.set()
        await asyncio.gather(*waiting)

    asyncio.run(run())


def test_a_large_request_whose_caller_has_left_is_freed_before_its_turn():
    may_finish = threading.Event()
    body = threading.Event()
    work = body.set
    body = weakref.ref(body)

    async def run(abandoned):
        blocking = asyncio.ensure_future(run_in_pool(1 << 30, may_finish.wait))
        waiting = asyncio.ensure_future(abandoned)
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        blocking.cancel()

    abandoned = run_in_pool(1 << 30, work)
    work = None
    try:
        asyncio.run(run(abandoned))
        gc.collect()
        assert body() is None
    finally:
        may_finish.set()
