"""How nodes agree on who is in a job, and on their ranks.

- `protocol/`: the messages, and their encoding.
- `coordinator/`: every decision, as a pure state machine. Start with `state_machine.py`.
- `client/`: a node's side, which keeps a stream open and turns directives into actions.
- `server/`: the gRPC server that runs coordinators, and saves before it sends.
- `embedded/`, `etcd/` and `daemon/`: the three places where that server can run. The first
  moves it among the job's own nodes: start with `embedded/failover.py`.
"""
