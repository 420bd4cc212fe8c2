"""Reads an attention layer's numbers of heads, and sets them to this rank's."""

from math import gcd

from elastic.runtime.parallel.plan import Role, Roles

# The attributes by which attention layers reshape.
_QUERIES = ("num_heads", "num_attention_heads")
KEYS = "num_key_value_heads"


def counted(attention: Role) -> dict[str, int]:
    """Returns the layer's attributes that count heads."""
    own = vars(attention.module)
    return {key: own[key] for key in (*_QUERIES, KEYS) if isinstance(own.get(key), int)}


def inside(attention: Role, roles: Roles, role: str) -> list[Role]:
    """Returns the layers within an attention that have that role."""
    return [found for found in roles[role] if found.name.startswith(f"{attention.name}.")]


def repeats(heads: int, sp: int) -> int:
    """Returns how many ranks get each key-value head, of which there may be fewer than ranks."""
    return sp // gcd(heads, sp)


def set_local_counts(roles: Roles, tp: int, sp: int) -> None:
    """Sets each attention's numbers of heads to those that tp and sp leave this rank."""
    for attention in roles.distinct("attention"):
        layer = attention.module
        for key, heads in counted(attention).items():
            times = repeats(heads // tp, sp)
            setattr(layer, key, heads * times // (tp * sp))
            if key == KEYS and hasattr(layer, "num_key_value_groups"):
                layer.num_key_value_groups //= times
