"""The decisions about one job's membership. Pure: no socket, thread or clock.

Start at `state_machine`. It admits nodes by `membership`, asks `scheduling` when a generation
starts and `assignment` who is in it, follows it with `generation` and `progress`, and has
`attribution` and `size_trial` judge its end. `directives` tells the nodes.
"""
