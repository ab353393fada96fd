"""The table of networks. It imports no torch, so that --help stays quick."""

import importlib
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cm.networks.driver import Driver


@dataclass(frozen=True)
class Network:
    """One row of the table.

    `driver` names the class, as module:class, that sizes, builds and runs the network. `flags` are
    the fields of `Spec` that shape it, and `exports` the layouts that `convert --to` can write.
    """

    driver: str
    flags: tuple[str, ...] = ()
    exports: tuple[str, ...] = ()


NETWORKS = {
    "adm": Network(
        "cm.networks.adm.driver:AdmDriver",
        flags=(
            "num_channels", "channel_mult", "num_res_blocks", "attention_resolutions", "num_heads",
            "num_heads_upsample", "num_head_channels", "use_scale_shift_norm", "resblock_updown",
            "use_new_attention_order", "dropout", "patch_size", "norm_groups",
        ),
        exports=("openai", "diffusers"),
    ),
    "diffusers": Network(
        "cm.networks.diffusers:DiffusersDriver", flags=("dropout",), exports=("diffusers",)
    ),
    "custom": Network("cm.networks.custom:CustomDriver"),
}  # fmt: skip
DEFAULT, CUSTOM = "adm", "custom"
SHAPE_FLAGS = frozenset(name for row in NETWORKS.values() for name in row.flags)
"""The flags that only some networks read."""


@cache
def driver_of(network: str) -> "Driver":
    module, _, name = NETWORKS[network].driver.partition(":")
    return getattr(importlib.import_module(module), name)()


def foreign_flags(network: str) -> frozenset[str]:
    """The flags that shape other networks, and not this one."""
    return SHAPE_FLAGS - set(NETWORKS[network].flags)
