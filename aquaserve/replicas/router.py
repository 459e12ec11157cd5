"""The routing rule, as Ray Serve's request router. It runs in the gateway's process."""

import time
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from aquaserve.replicas.affinity import Affinity
from aquaserve.replicas.call import Call

_PATIENCE_SECONDS = 3  # with a chosen replica that is full, or doesn't answer Ray's probes


class ConversationRouter(RequestRouter):
    """A Ray Serve request router that prefers the replica which has a conversation's prefix cached."""

    def initialize_state(self, **_: Any) -> None:
        self._affinity = Affinity()
        self._in_flight: Counter[str] = Counter()  # Ray's own counts expire while long replies run

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray tries the groups in order, takes the shortest queue in one, and asks again if none has room."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        call: Call = pending_request.args[0]
        everyone = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        willing = {name: replica for name, replica in everyone.items() if name not in call.refused_by} or everyone
        chosen = self._affinity.choose(call.transcript(), {name: self._in_flight[name] for name in willing})
        impatient = time.time() - pending_request.created_at > _PATIENCE_SECONDS
        return [[willing[chosen]], list(willing.values()) if impatient else []]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._in_flight[replica_id.unique_id] += 1

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if transcript := pending_request.args[0].transcript():
            self._affinity.remember(transcript, replica_id.unique_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._in_flight -= Counter([replica_id.unique_id])
