"""How many heads an attention layer has, and how many it is left with."""

from math import gcd

from elastic.runtime.parallel.plan import Role, Roles

# The attributes by which attention layers reshape.
_QUERIES = ("num_heads", "num_attention_heads")
KEYS = "num_key_value_heads"


def counted(attention: Role) -> dict[str, int]:
    own = vars(attention.module)
    return {key: own[key] for key in (*_QUERIES, KEYS) if isinstance(own.get(key), int)}


def inside(attention: Role, roles: Roles, role: str) -> list[Role]:
    return [it for it in roles[role] if it.name.startswith(f"{attention.name}.")]


def repeats(heads: int, sp: int) -> int:
    """With fewer key-value heads than ranks, each is given to several."""
    return sp // gcd(heads, sp)


def set_local_counts(roles: Roles, tp: int, sp: int) -> None:
    for attention in roles.distinct("attention"):
        layer = attention.module
        for key, heads in counted(attention).items():
            times = repeats(heads // tp, sp)
            setattr(layer, key, heads * times // (tp * sp))
            if key == KEYS and hasattr(layer, "num_key_value_groups"):
                layer.num_key_value_groups //= times
