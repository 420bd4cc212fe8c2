"""What a snapshot holds of a script's objects beyond their state dicts, and how it is loaded.

`contents` finds the parameters and optimizers in a state. `extras` saves and restores what their
state dicts lack, with the help of `gradients`, `settings` and `outline`. `rng` has the random
generators, and `loading` puts all of it back.
"""
