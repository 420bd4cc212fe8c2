"""Starts child processes, and makes sure that none outlives the launcher.

    agent (`spawner`) -> reaper -> fork server -> warm workers, standbys and the store
                                -> cold workers and the user's commands

The reaper and the fork server both run `spawn_server`, and the agent has a `spawn_client` for each.
"""
