"""Detects hung ranks, and checks the health of a node that was set aside.

`watchdog` polls a `rank_monitor` for each rank, against `hang_limits`. `hang_report` words it.
"""
