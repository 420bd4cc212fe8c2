"""`elastic-run`: reads the command line, and runs the agent that supervises a node's workers.

The way in is `cli.main`, `config.node.read_config`, `launch.launch` and `agent.Agent.run`.
"""
