"""Makes a fabric's recipes from the network adapters that this node has."""

import dataclasses
from pathlib import Path

from ezpz.cluster.network import detect_fast_network
from ezpz.cluster.sites.schema import ANY_PROVIDER, FabricRecipe, SiteFabric

VERBS_DEVICES = "/dev/infiniband/*"
IMAGE_RECIPE = "image"
"""The recipe that adds nothing of the host's."""
DEFAULT_RECIPE_NAMES = (IMAGE_RECIPE, "cxi", "cxi-auto", "cxi-plain", "efa", "psm3", "verbs")

_SOURCE = "Made by ezpz from this node's devices"
_DEVICES = {"cxi": ["/dev/cxi*", "/dev/gdrdrv"], "efa": [VERBS_DEVICES, "/dev/gdrdrv"]}
# What the sites with Slingshot set for NCCL and RCCL.
_CXI_TUNING = {
    "NCCL_NET_GDR_LEVEL": "PHB",
    "NCCL_CROSS_NIC": "1",
    "FI_CXI_DISABLE_HOST_REGISTER": "1",
    "FI_CXI_DEFAULT_CQ_SIZE": "131072",
}
_USUAL_FOLDERS = [
    "$LD_LIBRARY_PATH",
    "/opt/cray/libfabric/*/lib64",
    "/opt/amazon/ofi-nccl/lib*",
    "/opt/amazon/ofi-nccl/lib/*",
    "/opt/amazon/efa/lib*",
    "/usr/lib64",
]


def fabric_of_this_node(vendor: str | None, root: Path = Path("/")) -> SiteFabric:
    return default_fabric(vendor, *detect_fast_network(root))


def default_fabric(vendor: str | None, provider: str, name: str) -> SiteFabric:
    """`vendor` is the GPUs', and the rest is what `detect_fast_network` has found."""
    if provider == "verbs":
        recipes = _on_verbs(vendor)
    elif provider:
        own = FabricRecipe(
            _SOURCE, name=IMAGE_RECIPE, provider=provider, devices=_DEVICES[provider]
        )
        hosts = _on_hosts_libfabric(provider, vendor)
        recipes = [*(_tuned(hosts) if provider == "cxi" and hosts.plugin else [hosts]), own]
    else:  # Someone else's image may bring a plugin, for a network that ezpz does not know.
        recipes = [FabricRecipe(_SOURCE, name=IMAGE_RECIPE, provider=ANY_PROVIDER)]
    return SiteFabric(_SOURCE, name=name, recipes=recipes)


def _on_verbs(vendor: str | None) -> list[FabricRecipe]:
    if vendor != "xpu":
        # It names no provider, since an image may bring a vendor's plugin, with a name of its own.
        required = {"NCCL_NET": "IB"}
        return [FabricRecipe(_SOURCE, name="verbs", devices=[VERBS_DEVICES], required=required)]
    # Left to itself, psm3 may run on sockets under its own name.
    settings = {"verbs": {}, "psm3": {"PSM3_HAL": "verbs"}}
    return [
        FabricRecipe(
            _SOURCE,
            name=provider,
            provider=provider,
            devices=[VERBS_DEVICES],
            variables={"FI_PROVIDER": provider, **more},
        )
        for provider, more in settings.items()
    ]


def _on_hosts_libfabric(provider: str, vendor: str | None) -> FabricRecipe:
    recipe = FabricRecipe(
        _SOURCE,
        name=provider,
        provider=provider,
        library_path=_USUAL_FOLDERS,
        devices=_DEVICES[provider],
        variables={"FI_PROVIDER": provider},
    )
    if provider == "cxi":  # Its default monitor can deadlock with a GPU's allocator.
        recipe.variables = {**recipe.variables, "FI_MR_CACHE_MONITOR": "userfaultfd"}
    if vendor == "xpu":
        recipe.preload = ["libfabric.so.1"]
    else:
        recipe.plugin = "librccl-net.so" if vendor == "rocm" else "libnccl-net.so"
    return recipe


def _tuned(plain: FabricRecipe) -> list[FabricRecipe]:
    """Return Slingshot's recipes for NCCL, with the sites' settings first."""
    settings = {
        "cxi": _CXI_TUNING,
        # Users report that new plugins do not start on libfabric 2.3 without it. It costs threads.
        "cxi-auto": {**_CXI_TUNING, "OFI_NCCL_PROGRESS_MODEL": "AUTO"},
        "cxi-plain": {},
    }
    return [
        dataclasses.replace(plain, name=name, variables={**plain.variables, **more})
        for name, more in settings.items()
    ]


# MERGED from ezpz.launch.planning.recipes

USER_RECIPE = "own"
