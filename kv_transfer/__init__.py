"""KV transfer: moves a prompt's KV cache from a context (prefill) worker to a generation (decode)
worker. It is the counterpart of vLLM's KV connector.

Read route_endpoint.py first: the bytes move in its `_send_kv` and `_recv_kv`.

A *link* carries KV in one direction between two workers. It has a *route* for each pair of ranks
that have layers and KV heads in common, and each route has a *channel*, which is a two-rank NCCL or
gloo communicator. A prompt's KV travels as *KV chunks*, each a run of tokens in one cache group.

The workers first agree on each chunk, by messages that the orchestrator relays: the receiver sends
a Pull, the sender an Offer, and the receiver a Grant. Each end then goes down this chain of calls:

1. The role. `GenerationRole.on_offer` (generation_worker/role.py) starts the receive, and
   `ContextRole.on_grant` (context_worker/role.py) starts the send.
2. The transfer table (transfer_table.py). The role has one for each peer, and calls
   `post_transfer` on its `link`. That is a `RankGroupLink` (in worker_process), which passes the
   call to every rank of the worker.
3. The link (link.py). At each rank, `RankLink.post_to_routes` calls `RouteEndpoint.enqueue` for
   each of the rank's routes.
4. The route endpoint (route_endpoint.py). On a thread of the endpoint's, `_send_kv` gathers the
   blocks into a staging buffer and sends it, or `_recv_kv` receives and scatters.
5. The channel: `send` and `receive` of `NcclChannel` (nccl.py) or `GlooChannel` (gloo.py).

plan.py works out the routes and the chunks. The transports (transport.py) also make the process
groups that tensor and pipeline parallelism use inside one worker.
"""
